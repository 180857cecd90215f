"""The training engine: ZeRO, precision and schedules."""

from shardwise.train.engine import Engine
from shardwise.train.setup import initialize

__all__ = ["Engine", "initialize"]
