"""Takes a model back from a stage-3 engine, so that another can be made for it."""

from __future__ import annotations

from torch import nn

from shardwise.materialize.spread import settle
from shardwise.materialize.zero_init import spread_out
from shardwise.train.zero.access.tensors import make_plain
from shardwise.train.zero.state import owner_of
from shardwise.train.zero.whole import read_weight


def take_back(model: nn.Module) -> None:
    """Leaves a stage-3 model as `zero.Init` would, for the next engine. DPO makes two, and so do two trainers."""
    owners = {zero for param in model.parameters() if (zero := owner_of(param)) is not None}
    zero = owners.pop() if len(owners) == 1 else None
    if zero is None or zero.stage3 is None or zero.mesh.partners.size > 1:
        return
    if zero.params.keys() - set(map(id, model.parameters())) or any(s.packing for s in zero.params.values()):
        return  # `initialize` says that the model is sharded already
    zero.release()
    for sharded in zero.params.values():
        make_plain(sharded.param, read_weight(zero, sharded).to(sharded.dtype))
        settle([spread_out(sharded.param, zero.mesh)])
    zero.stage3.remove()  # also so that the old shards can be freed
    zero.stage3, zero.weights = None, {}
