"""GGUF files for llama.cpp."""

from shardwise.quant.gguf.blocks import WIDTHS
from shardwise.quant.gguf.file import write_gguf

__all__ = ["WIDTHS", "write_gguf"]
