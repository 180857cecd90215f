"""Takes a model back from a stage-3 engine, so that another can be made for it."""

from __future__ import annotations

import inspect

from torch import nn

from shardwise.materialize.spread import settle
from shardwise.materialize.zero_init import spread_out
from shardwise.train.parameter import LINK
from shardwise.train.sharding import Sharding, owner_of
from shardwise.train.whole import read_weight


def take_back(model: nn.Module) -> None:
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
