"""Whole fp32 tensors of a parameter, at any stage. Every rank makes the same calls, with the same values."""

from importlib import import_module
from typing import Any

import torch

from shardwise.errors import ConfigError
from shardwise.kernels import wide_dtype
from shardwise.train.zero import whole

__all__ = [
    "safe_get_full_fp32_param",
    "safe_get_full_grad",
    "safe_get_full_optimizer_state",
    "safe_get_local_fp32_param",
    "safe_get_local_grad",
    "safe_get_local_optimizer_state",
    "safe_set_full_fp32_param",
    "safe_set_full_grad",
    "safe_set_full_optimizer_state",
    "safe_set_local_fp32_param",
    "safe_set_local_grad",
    "safe_set_local_optimizer_state",
]
__path__: list[str] = []  # DeepSpeed's is a package: `from shardwise.utils.zero_to_fp32 import ...`


def safe_get_full_fp32_param(param: torch.Tensor) -> torch.Tensor:
    """A copy of the master weights."""
    weight = whole.read_weight(*whole.locate(param))
    return weight.to(wide_dtype(weight.dtype))


def safe_get_full_grad(param: torch.Tensor) -> torch.Tensor | None:
    """A copy of the gradient accumulated so far: averaged, unscaled and not yet clipped. None if no rank has one."""
    return whole.read_grad(*whole.locate(param))


def safe_get_full_optimizer_state(param: torch.Tensor, optim_state_key: str) -> torch.Tensor | None:
    """A copy of one entry of the optimizer's state, such as "exp_avg". None until a step has updated the parameter."""
    return whole.read_state(*whole.locate(param), optim_state_key)


def safe_set_full_fp32_param(param: torch.Tensor, value: torch.Tensor) -> None:
    whole.write_weight(*whole.locate(param), value)


def safe_set_full_grad(param: torch.Tensor, value: torch.Tensor) -> None:
    whole.write_grad(*whole.locate(param), value)


def safe_set_full_optimizer_state(param: torch.Tensor, value: torch.Tensor, optim_state_key: str) -> None:
    whole.write_state(*whole.locate(param), optim_state_key, value)


def safe_get_local_fp32_param(param: torch.Tensor) -> torch.Tensor | None:
    """A copy of this rank's rows of the master weights, flat. Like all the local forms, it is collective."""
    return _local(param, safe_get_full_fp32_param(param))


def safe_get_local_grad(param: torch.Tensor) -> torch.Tensor | None:
    return _local(param, safe_get_full_grad(param))


def safe_get_local_optimizer_state(param: torch.Tensor, optim_state_key: str) -> torch.Tensor | None:
    return _local(param, safe_get_full_optimizer_state(param, optim_state_key))


def safe_set_local_fp32_param(param: torch.Tensor, value: torch.Tensor) -> None:
    safe_set_full_fp32_param(param, _full(param, value))


def safe_set_local_grad(param: torch.Tensor, value: torch.Tensor) -> None:
    safe_set_full_grad(param, _full(param, value))


def safe_set_local_optimizer_state(param: torch.Tensor, value: torch.Tensor, optim_state_key: str) -> None:
    safe_set_full_optimizer_state(param, _full(param, value), optim_state_key)


def _local(param: torch.Tensor, full: torch.Tensor | None) -> torch.Tensor | None:
    _, sharded = whole.locate(param)
    if full is None or tuple(full.shape) != sharded.layout.shape:  # a count of steps is the same everywhere
        return full
    return sharded.kept_of(sharded.whole_of(full)).flatten().clone()


def _full(param: torch.Tensor, local: torch.Tensor) -> torch.Tensor:
    zero, sharded = whole.locate(param)
    with zero.mesh.together(f"setting {sharded.name}"):
        if local.numel() != (kept := torch.Size(sharded.kept_shape).numel()):
            raise ConfigError(f"This rank keeps {kept} elements of {sharded.name}, but the value has {local.numel()}.")
    rows = local.detach().to(zero.mesh.device, wide_dtype(sharded.dtype)).reshape(sharded.kept_shape)
    return whole.assemble_logical(zero, sharded, rows)


def __getattr__(name: str) -> Any:
    return import_module("shardwise.compat.names").look_up("shardwise", "utils", name)
