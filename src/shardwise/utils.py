"""Whole fp32 tensors of a parameter, at any stage. Every rank makes the same calls, with the same values."""

from __future__ import annotations

import torch

from shardwise.kernels import wide_dtype
from shardwise.train import whole

__all__ = [
    "safe_get_full_fp32_param",
    "safe_get_full_grad",
    "safe_get_full_optimizer_state",
    "safe_set_full_fp32_param",
    "safe_set_full_grad",
    "safe_set_full_optimizer_state",
]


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
