"""Sharded training for ordinary PyTorch models. What `__all__` lists is public; everything else may change."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shardwise.errors import CheckpointError, ConfigError, DataError, ModelError, RankError, ShardwiseError, UsageError

if TYPE_CHECKING:
    from shardwise import nn, utils, zero
    from shardwise.comm import init_distributed
    from shardwise.materialize import OnDevice
    from shardwise.policy import Policy
    from shardwise.train import Engine, initialize

__version__ = "0.1.0"
__all__ = [
    "CheckpointError",
    "ConfigError",
    "DataError",
    "Engine",
    "ModelError",
    "OnDevice",
    "Policy",
    "RankError",
    "ShardwiseError",
    "UsageError",
    "init_distributed",
    "initialize",
    "nn",
    "utils",
    "zero",
]

# Imported on first use, so that the command line answers before torch has loaded.
_HOMES = {
    "Engine": "train",
    "initialize": "train",
    "OnDevice": "materialize",
    "Policy": "policy",
    "init_distributed": "comm",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"shardwise.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"shardwise.{name}")
    raise AttributeError(f"module 'shardwise' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
