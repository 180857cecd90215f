"""`deepspeed.utils.groups`: torch's process groups along the mesh of the latest engine, made when first asked for."""

from typing import Any

import torch.distributed as dist

from shardwise.compat.api.collectives import get_rank, get_world_size
from shardwise.layout import DATA, SEQUENCE, TENSOR, MeshShape

_latest: list[MeshShape] = []
_made: dict[tuple[Any, tuple[int, ...]], Any] = {}


def follow(shape: MeshShape) -> None:
    _latest[:] = [shape]


def members(shape: MeshShape, *axes: str) -> tuple[int, ...]:
    return tuple(shape.member(get_rank(), index, *axes) for index in range(shape.size(*axes)))


def group_of(ranks: tuple[int, ...]) -> Any:
    """Collective among those ranks, the first time."""
    if not dist.is_initialized() or len(ranks) == dist.get_world_size():
        return dist.group.WORLD
    if (key := (dist.group.WORLD, ranks)) not in _made:
        _made[key] = dist.new_group(list(ranks), use_local_synchronization=True)
    return _made[key]


def _getters(*axes: str) -> tuple[Any, Any, Any]:
    def ranks() -> tuple[int, ...]:
        return members(_latest[0] if _latest else MeshShape.of(shard=get_world_size()), *axes)

    return (
        lambda: group_of(ranks()),
        lambda: len(ranks()),
        lambda: ranks().index(get_rank()),
    )


_AXES = {"sequence": (SEQUENCE,), "data": DATA, "sequence_data": (*DATA, SEQUENCE), "model": (TENSOR,)}
_GETTERS = {
    f"_get_{kind}_parallel_{what}": getter
    for kind, axes in _AXES.items()
    for what, getter in zip(("group", "world_size", "rank"), _getters(*axes), strict=True)
}
globals().update(_GETTERS)
__all__ = list(_GETTERS)
