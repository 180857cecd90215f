"""Sequence parallelism: each rank runs the blocks on its own tokens, and attention on its own heads (Ulysses)."""
