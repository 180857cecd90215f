"""What transformers, accelerate and TRL need of `initialize` and `zero.Init`, when they import `deepspeed`."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from shardwise import zero
from shardwise.compat import setup
from shardwise.compat.collectives import lend_in_torchs_calls
from shardwise.compat.taking_back import take_back
from shardwise.materialize.marks import ZeroParamStatus


class Init(zero.Init):
    def __enter__(self) -> None:
        lend_in_torchs_calls()
        super().__enter__()


@functools.wraps(setup.initialize)
def initialize(*args: Any, **kwargs: Any) -> Any:
    given = setup.arguments_of(args, kwargs)
    config, model = given.get("config_params"), given.get("model")
    if isinstance(config, Mapping) and "optimizer" not in config and given.get("optimizer") is None:
        # To evaluate without training, Trainer removes the optimizer's block and leaves the scheduler's.
        given["config_params"] = {key: value for key, value in config.items() if key != "scheduler"}
    if isinstance(model, nn.Module):
        take_back(model)
    engine, optimizer, *others = setup.initialize(**given)
    lend_in_torchs_calls()
    if optimizer is not None and engine.zero_optimization_stage() == 3:
        # TRL asks this of whatever a backward pass finds saved, which here is a gathered copy.
        torch.Tensor.ds_status = ZeroParamStatus.AVAILABLE  # type: ignore[attr-defined]
        vars(optimizer)["parameter_offload"] = _no_hooks_to_remove()
    return engine, optimizer, *others


def _no_hooks_to_remove() -> SimpleNamespace:
    """To generate, TRL gathers all weights and takes DeepSpeed's hooks off. Ours use gathered weights as they are."""
    nothing = SimpleNamespace(named_parameters=lambda recurse: (), ds_external_parameters=tuple)
    return SimpleNamespace(module=nothing, forward_hooks=[], backward_hooks=[], _register_deepspeed_module=id)
