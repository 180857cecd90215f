"""GGUF files for llama.cpp."""

from shardwise.export.writers.gguf.file import check_tokenizer, formats_of, left_out, write_gguf
