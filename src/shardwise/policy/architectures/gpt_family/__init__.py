"""Decoders with layer norms and a plain MLP."""
