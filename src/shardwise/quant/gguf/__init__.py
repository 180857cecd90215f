"""GGUF files for llama.cpp."""

from shardwise.quant.gguf.blocks import WIDTHS
from shardwise.quant.gguf.file import check_model, check_tokenizer, write_gguf

__all__ = ["WIDTHS", "check_model", "check_tokenizer", "write_gguf"]
