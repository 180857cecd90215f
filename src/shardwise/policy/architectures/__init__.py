"""One file per architecture. Patterns start at the backbone, below any task head."""
