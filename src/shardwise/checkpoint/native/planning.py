"""Which saved ranks hold a box of a logical tensor. Pure arithmetic, whose cost does not grow with the data ranks."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple, TypeVar

from shardwise.layout import Box, Coord, Layout

Name = TypeVar("Name")


class Read(NamedTuple):
    """One copy out of a saved rank's file. Both boxes are in the logical tensor's indices."""

    rank: int
    stored: Box  # what that rank wrote as one tensor
    wanted: Box  # the part of it that is needed


def plan_load(saved: Mapping[Name, Layout], now: Mapping[Name, Layout], coord: Coord) -> dict[Name, list[Read]]:
    """For each tensor, the reads that fill the shard of the rank at `coord`."""
    return {
        name: [read for piece in layout.pieces(coord) for read in locate(saved[name], piece.logical)]
        for name, layout in now.items()
    }


@functools.lru_cache(maxsize=256)  # a model's layers, and a weight's moments, all ask the same
def locate(saved: Layout, box: Box) -> tuple[Read, ...]:
    """The reads that tile `box`."""
    if not saved.shape:
        return (Read(0, box, box),)
    reads = []
    before_zero = replace(saved, data_size=1, replicas=1)
    for tensor in range(1 if saved.cut is None else saved.tensor_size):
        _, rows_each = saved.rows(Coord(0, tensor))
        data_ranks: set[int] = set()
        for piece in before_zero.pieces(Coord(0, tensor)):
            if piece.primary and (common := piece.logical.meet(box)) is not None:
                local = common.carried(piece.logical, piece.local)
                data_ranks.update(range(local.start[0] // rows_each, (local.stop[0] - 1) // rows_each + 1))
        for data in sorted(data_ranks):
            for piece in saved.pieces(Coord(data, tensor)):
                if piece.primary and (common := piece.logical.meet(box)) is not None:
                    reads.append(Read(data * saved.tensor_size + tensor, piece.logical, common))
    return tuple(reads)
