"""Which saved ranks hold a box of a logical tensor. Pure arithmetic, whose cost does not grow with the data ranks."""

import functools
from typing import NamedTuple

from shardwise.layout import Box, Layout


class Read(NamedTuple):
    """One copy out of a saved rank's file. Both boxes are in the logical tensor's indices."""

    rank: int
    stored: Box  # what that rank wrote as one tensor
    wanted: Box  # the part of it that is needed


@functools.lru_cache(maxsize=256)  # a model's layers, and a weight's moments, all ask the same
def locate(saved: Layout, box: Box) -> tuple[Read, ...]:
    """The reads that tile `box`."""
    held = ((rank, piece.logical) for rank in saved.holders(box) for piece in saved.pieces(rank) if piece.primary)
    return tuple(Read(rank, stored, common) for rank, stored in held if (common := stored.meet(box)) is not None)
