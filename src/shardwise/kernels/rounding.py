"""Quantizes weights natively, to the bytes that `formats.quantize` gives."""

from shardwise.formats import quantize

__all__ = ["quantize"]
