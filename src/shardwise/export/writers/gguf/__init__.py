"""GGUF files for llama.cpp."""

from shardwise.export.writers.gguf.blocks import WIDTHS
from shardwise.export.writers.gguf.file import check_model, check_tokenizer, write_gguf
