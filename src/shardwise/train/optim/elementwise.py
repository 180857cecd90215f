"""Refuses an optimizer whose update would change when it sees a shard instead of the whole matrix."""

import inspect
from typing import Any

import torch
from torch import optim

from shardwise.errors import ConfigError
from shardwise.train.optim.lamb import Lamb
from shardwise.train.optim.muon import Muon
from shardwise.train.optim.optimizers import PLAIN_ADAMS

_TRIAL_STEPS = (1, 30)  # most differ at once, and those are the slow ones
_KNOWN = (
    *(optim.SGD, optim.ASGD, *PLAIN_ADAMS, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adadelta, optim.Adagrad, optim.RMSprop, optim.Rprop),
)


def is_known(optimizer: optim.Optimizer) -> bool:
    """Whether it is one of torch's that update each element on its own."""
    return type(optimizer) in _KNOWN


def check_shardable(optimizer: optim.Optimizer, sharded: bool, allow_untested: bool) -> None:
    name = type(optimizer).__name__
    if isinstance(optimizer, optim.LBFGS | optim.SparseAdam):
        raise ConfigError(f"{name} needs a closure or sparse gradients, and the engine gives neither. Use AdamW.")
    if not sharded or is_known(optimizer) or isinstance(optimizer, Muon) or type(optimizer) is Lamb:
        return
    if type(optimizer).__module__.startswith("bitsandbytes.") and getattr(optimizer.args, "optim_bits", 32) == 8:  # type: ignore[attr-defined]
        raise ConfigError(
            f"{name} packs its state in blocks of each rank's shard, which no checkpoint could hold. Use AdamW, and "
            'set "shardwise": {"optimizer_state": "int8"} in the config.'
        )
    try:
        with torch.random.fork_rng(devices=[]):
            trials = ((group, steps) for steps in _TRIAL_STEPS for group in optimizer.param_groups)
            agrees = all(_same_on_shards(optimizer, *trial) for trial in trials)
    except Exception as error:
        if allow_untested:
            return
        raise ConfigError(
            f"Could not try {name} on a small matrix to see whether it works on shards ({error}). If it updates each "
            'element on its own, set "zero_allow_untested_optimizer": true. Otherwise use ZeRO stage 0, without '
            "tensor parallelism."
        ) from error
    if not agrees:
        raise ConfigError(
            f"{name} updates a matrix as a whole, so its update would be wrong on the shards of ZeRO stages 1 to 3 "
            "and of tensor parallelism. Use stage 0 alone, or an optimizer that updates each element on its own, "
            "such as AdamW. The config's optimizer type Muon works at every stage."
        )


def _same_on_shards(optimizer: optim.Optimizer, group: dict[str, Any], steps: int) -> bool:
    generator = torch.Generator().manual_seed(0)
    # Large enough for optimizers that factor only large matrices, and long enough for those that adapt their rate.
    values = torch.randn(1 + steps, 256, 128, generator=generator, device="cpu", dtype=torch.float64)
    values[1:] += values[1].clone()  # gradients that agree from step to step
    values[:, :128] *= 5  # so that any statistic of a shard differs from the matrix's
    whole = _updates(optimizer, group, values)
    parts = torch.cat([_updates(optimizer, group, half) for half in values.chunk(2, 1)])
    return bool((whole - parts).norm() <= 1e-4 * whole.norm())


def _updates(optimizer: optim.Optimizer, group: dict[str, Any], values: torch.Tensor) -> torch.Tensor:
    """How a fresh optimizer like this one moves `values[0]`, given the other values as gradients."""
    weight = torch.nn.Parameter(values[0].clone())
    accepted = inspect.signature(type(optimizer)).parameters
    defaults = {key: value for key, value in optimizer.defaults.items() if key in accepted}
    settings = {key: value for key, value in group.items() if key != "param_names"}
    settings["params"] = [weight]
    if settings.get("lr") is not None:  # a schedule may have set it to zero
        settings["lr"] = max(float(settings["lr"]), 0.1)
    trial = type(optimizer)([settings], **defaults)
    for grad in values[1:]:
        weight.grad = grad.clone()
        trial.step()
    return weight.detach() - values[0]
