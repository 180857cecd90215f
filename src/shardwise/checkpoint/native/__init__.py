"""Our own format, which docs/formats/checkpoint.md specifies."""
