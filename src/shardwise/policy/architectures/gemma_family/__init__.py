"""Gemma, in all its generations."""
