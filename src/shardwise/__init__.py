"""Sharded training for ordinary PyTorch models. What `__all__` lists is public; everything else may change."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shardwise.compat import names as _names
from shardwise.errors import CheckpointError, ConfigError, DataError, ModelError, RankError, ShardwiseError, UsageError

if TYPE_CHECKING:
    from shardwise import nn, policy, utils, zero
    from shardwise.comm import init_distributed
    from shardwise.compat.api.accelerator import get_accelerator
    from shardwise.compat.api.arguments import add_config_arguments
    from shardwise.compat.engine import DeepSpeedEngine
    from shardwise.compat.setup import initialize, tp_model_init
    from shardwise.infer import InferenceEngine, init_inference
    from shardwise.infer.check import check_policy
    from shardwise.materialize import OnDevice
    from shardwise.policy import Policy, register_policy
    from shardwise.quant.curvature import curvature
    from shardwise.quant.eigenvalue import Eigenvalue
    from shardwise.quant.report import QuantizationReport
    from shardwise.recipes.quantize.api import quantize
    from shardwise.train import Engine

__version__ = "0.1.0"
__all__ = [
    "CheckpointError",
    "ConfigError",
    "DataError",
    "DeepSpeedEngine",
    "Eigenvalue",
    "Engine",
    "InferenceEngine",
    "ModelError",
    "OnDevice",
    "Policy",
    "QuantizationReport",
    "RankError",
    "ShardwiseError",
    "UsageError",
    "add_config_arguments",
    "check_policy",
    "curvature",
    "get_accelerator",
    "init_distributed",
    "init_inference",
    "initialize",
    "nn",
    "policy",
    "quantize",
    "register_policy",
    "tp_model_init",
    "utils",
    "zero",
]

# Imported on first use, so that the command line answers before torch has loaded.
_HOMES = {
    "Engine": "train",
    "initialize": "compat.setup",
    "InferenceEngine": "infer",
    "init_inference": "infer",
    "OnDevice": "materialize",
    "Policy": "policy",
    "register_policy": "policy",
    "check_policy": "infer.check",
    "init_distributed": "comm",
    "curvature": "quant.curvature",
    "Eigenvalue": "quant.eigenvalue",
    "quantize": "recipes.quantize.api",
    "QuantizationReport": "quant.report",
    "DeepSpeedEngine": "compat.engine",
    "tp_model_init": "compat.setup",
    "get_accelerator": "compat.api.accelerator",
    "add_config_arguments": "compat.api.arguments",
}
_names.serve_under_shardwise()


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"shardwise.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"shardwise.{name}")
    return _names.look_up("shardwise", "", name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
