"""What transformers, accelerate and TRL need of `initialize` and `zero.Init`, when they import `deepspeed`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from shardwise import zero
from shardwise.compat import setup
from shardwise.compat.collectives import lend_in_torchs_calls
from shardwise.materialize.marks import ZeroParamStatus
from shardwise.materialize.spread import settle
from shardwise.materialize.zero_init import spread_out
from shardwise.train.parameter import LINK
from shardwise.train.sharding import Sharding, owner_of
from shardwise.train.whole import read_weight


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
        _take_back(model)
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


def _take_back(model: nn.Module) -> None:
    """Leaves a stage-3 model as `zero.Init` would, for the next engine. DPO makes two, and so do two trainers."""
    owners = {sharding for param in model.parameters() if (sharding := owner_of(param)) is not None}
    sharding = owners.pop() if len(owners) == 1 else None
    if sharding is None or sharding.stage3 is None or sharding.mesh.tensor_size > 1:
        return
    if sharding.slots.keys() - set(map(id, model.parameters())) or any(s.packing for s in sharding.slots.values()):
        return  # `initialize` says that the model is sharded already
    for slot in sharding.slots.values():
        whole, param = read_weight(sharding, slot).to(slot.dtype), slot.param
        param.__class__ = nn.Parameter
        del param.__dict__[LINK]
        param.data = whole
        del whole
        settle([spread_out(param, sharding.mesh)])
    _unhook(model, sharding)
    sharding.release()
    sharding.stage3 = None


def _unhook(model: nn.Module, sharding: Sharding) -> None:
    """Also so that the old shards can be freed."""
    for module in model.modules():
        listing = module._state_dict_pre_hooks, module._state_dict_hooks
        for hooks in (module._forward_pre_hooks, module._forward_hooks, *listing):
            for key, hook in list(hooks.items()):
                if getattr(getattr(hook, "func", hook), "__self__", None) is sharding.stage3:
                    del hooks[key]
        generate = vars(module).get("generate")
        if inspect.isfunction(generate) and sharding.stage3 in inspect.getclosurevars(generate).nonlocals.values():
            vars(module)["generate"] = vars(generate)["__wrapped__"]
