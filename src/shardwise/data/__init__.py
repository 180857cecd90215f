"""Users' files into rows of tokens."""
