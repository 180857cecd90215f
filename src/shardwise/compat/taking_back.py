"""Takes a model back from a stage-3 engine, so that another can be made for it."""

from __future__ import annotations

from torch import nn

from shardwise.materialize.spread import settle
from shardwise.materialize.zero_init import spread_out
from shardwise.train.access.tensors import make_plain
from shardwise.train.sharding import owner_of
from shardwise.train.whole import read_weight


def take_back(model: nn.Module) -> None:
    """Leaves a stage-3 model as `zero.Init` would, for the next engine. DPO makes two, and so do two trainers."""
    owners = {sharding for param in model.parameters() if (sharding := owner_of(param)) is not None}
    sharding = owners.pop() if len(owners) == 1 else None
    if sharding is None or sharding.stage3 is None or sharding.mesh.tensor_size > 1:
        return
    if sharding.slots.keys() - set(map(id, model.parameters())) or any(s.packing for s in sharding.slots.values()):
        return  # `initialize` says that the model is sharded already
    sharding.release()
    for slot in sharding.slots.values():
        make_plain(slot.param, read_weight(sharding, slot).to(slot.dtype))
        settle([spread_out(slot.param, sharding.mesh)])
    sharding.stage3.remove()  # also so that the old shards can be freed
    sharding.stage3, sharding.weights = None, {}
