"""The training engine, and its parts: ZeRO, the optimizer, checkpointing, offload and MoQ."""

from shardwise.train.engine import Engine
from shardwise.train.setup import initialize
