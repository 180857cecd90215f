"""Refuses an optimizer whose update would change when it sees a shard instead of the whole matrix."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import optim

from shardwise.errors import ConfigError

_KNOWN = (
    *(optim.SGD, optim.ASGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adadelta, optim.Adagrad, optim.RMSprop, optim.Rprop),
)


def check_shardable(optimizer: optim.Optimizer, sharded: bool, allow_untested: bool) -> None:
    name = type(optimizer).__name__
    if isinstance(optimizer, optim.LBFGS | optim.SparseAdam):
        raise ConfigError(f"{name} needs a closure or sparse gradients, and the engine gives neither. Use AdamW.")
    if not sharded or type(optimizer) in _KNOWN:
        return
    try:
        with torch.random.fork_rng(devices=[]):
            agrees = all(_same_on_shards(optimizer, group) for group in optimizer.param_groups)
    except Exception as error:
        if allow_untested:
            return
        raise ConfigError(
            f"Could not try {name} on a small matrix to see whether it works on shards ({error}). If it updates each "
            'element on its own, set "zero_allow_untested_optimizer": true. Otherwise use ZeRO stage 0.'
        ) from error
    if not agrees:
        raise ConfigError(
            f"{name} updates a matrix as a whole, so its update would be wrong on the shards of ZeRO stages 1 to 3. "
            "Use stage 0, or an optimizer that updates each element on its own, such as AdamW."
        )


def _same_on_shards(optimizer: optim.Optimizer, group: dict[str, Any]) -> bool:
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(4, 8, 6, generator=generator, device="cpu", dtype=torch.float32)
    values[:, :3] *= 5  # so that any statistic of a shard differs from the matrix's
    whole = _updates(optimizer, group, values)
    parts = torch.cat([_updates(optimizer, group, values[:, :3]), _updates(optimizer, group, values[:, 3:])])
    return torch.allclose(whole, parts, rtol=1e-3, atol=1e-5)


def _updates(optimizer: optim.Optimizer, group: dict[str, Any], values: torch.Tensor) -> torch.Tensor:
    """How a fresh optimizer like this one moves `values[0]`, given the other values as gradients."""
    weight = torch.nn.Parameter(values[0].clone())
    accepted = inspect.signature(type(optimizer)).parameters
    defaults = {key: value for key, value in optimizer.defaults.items() if key in accepted}
    settings = {key: value for key, value in group.items() if key != "param_names"} | {"params": [weight]}
    if settings.get("lr") is not None:  # a schedule may have set it to zero
        settings["lr"] = 0.1
    trial = type(optimizer)([settings], **defaults)
    for grad in values[1:]:
        weight.grad = grad.clone()
        trial.step()
    return weight.detach() - values[0]
