"""Layers."""

from shardwise.nn._linear import Linear, linear

__all__ = ["Linear", "linear"]
