"""Llama, and the decoders that vary its block."""
