"""Qwen, from its second generation on."""
