"""Our own format, which docs/checkpoint-format.md specifies."""
