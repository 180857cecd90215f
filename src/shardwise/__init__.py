"""Sharded training for ordinary PyTorch models. What `__all__` lists is public; everything else may change."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shardwise.errors import CheckpointError, ConfigError, DataError, ModelError, RankError, ShardwiseError, UsageError

if TYPE_CHECKING:
    from shardwise import nn, policy, utils, zero
    from shardwise.comm import init_distributed
    from shardwise.infer import InferenceEngine, init_inference
    from shardwise.infer.check import check_policy
    from shardwise.materialize import OnDevice
    from shardwise.policy import Policy, register_policy
    from shardwise.train import Engine, initialize

__version__ = "0.1.0"
__all__ = [
    "CheckpointError",
    "ConfigError",
    "DataError",
    "Engine",
    "InferenceEngine",
    "ModelError",
    "OnDevice",
    "Policy",
    "RankError",
    "ShardwiseError",
    "UsageError",
    "check_policy",
    "init_distributed",
    "init_inference",
    "initialize",
    "nn",
    "policy",
    "register_policy",
    "utils",
    "zero",
]

# Imported on first use, so that the command line answers before torch has loaded.
_HOMES = {
    "Engine": "train",
    "initialize": "train",
    "InferenceEngine": "infer",
    "init_inference": "infer",
    "OnDevice": "materialize",
    "Policy": "policy",
    "register_policy": "policy",
    "check_policy": "infer.check",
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
