"""GGUF files for llama.cpp."""

from shardwise.export.gguf.blocks import WIDTHS
from shardwise.export.gguf.file import check_model, check_tokenizer, write_gguf

__all__ = ["WIDTHS", "check_model", "check_tokenizer", "write_gguf"]
