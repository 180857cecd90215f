"""A run's `--out`: whose it is, and what is written there."""
