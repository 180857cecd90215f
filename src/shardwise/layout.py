"""Which boxes of a logical tensor a rank holds. Pure arithmetic: no tensor and no process group.

A *logical* tensor has the name and shape that it has in the plain model's `state_dict()`. A tensor-parallel `Cut`
gives each tensor rank a *local* tensor. ZeRO then cuts the local tensor by rows into one *shard* per data rank.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from shardwise.errors import ConfigError

Shape = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Box:
    """The indices from `start` up to `stop` in every dimension. A box with no dimensions is a scalar."""

    start: Shape
    stop: Shape

    @classmethod
    def whole(cls, shape: Iterable[int]) -> Box:
        stop = tuple(shape)
        return cls((0,) * len(stop), stop)

    @property
    def shape(self) -> Shape:
        return tuple(stop - start for start, stop in zip(self.start, self.stop, strict=True))

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.start, self.stop))

    def along(self, dim: int, start: int, stop: int) -> Box:
        """This box with another extent in one dimension."""
        return Box((*self.start[:dim], start, *self.start[dim + 1 :]), (*self.stop[:dim], stop, *self.stop[dim + 1 :]))

    def meet(self, other: Box) -> Box | None:
        """What both boxes hold, or None when that is nothing."""
        start, stop = tuple(map(max, self.start, other.start)), tuple(map(min, self.stop, other.stop))
        return Box(start, stop) if all(map(int.__lt__, start, stop)) else None

    def carried(self, source: Box, target: Box) -> Box:
        """Where this part of `source` lies once `source` is moved onto `target`."""
        shift = [new - old for new, old in zip(target.start, source.start, strict=True)]
        return Box(tuple(map(int.__add__, self.start, shift)), tuple(map(int.__add__, self.stop, shift)))


class Piece(NamedTuple):
    """A box of the logical tensor and its place in a rank's shard: `shard[local] == tensor[logical]`."""

    logical: Box
    local: Box
    primary: bool = True  # false for a replica, so that the primary pieces of all ranks tile the tensor once


def overlaps(sources: Iterable[Piece], targets: Iterable[Piece]) -> Iterator[tuple[Box, Box]]:
    """The copies that fill a target shard from a source shard, as (box in the source, box in the target)."""
    targets = list(targets)
    for source in sources:
        for target in targets:
            if (common := source.logical.meet(target.logical)) is not None:
                yield common.carried(source.logical, source.local), common.carried(target.logical, target.local)


def row_bounds(rows: int, ranks: int) -> tuple[int, ...]:
    """ZeRO's cut: rank r holds the rows from `bounds[r]` up to `bounds[r + 1]`. The last ranks may hold none."""
    return tuple(_row_bound(rows, ranks, rank) for rank in range(ranks + 1))


def _row_bound(rows: int, ranks: int, rank: int) -> int:
    return min(rows, -(-rows // ranks) * rank)


def _share(count: int, ranks: int, rank: int) -> tuple[int, int]:
    """An even split in which the first ranks take what is left over."""
    each, extra = divmod(count, ranks)
    return rank * each + min(rank, extra), (rank + 1) * each + min(rank + 1, extra)


@dataclass(frozen=True, slots=True)
class Part:
    """One stretch of the cut dimension that is split on its own: Q, K or V of a fused matrix, or all of a plain one.

    Cuts fall between whole `unit`s (a head). `groups` is the number of KV heads, so that queries go where their keys
    go. With more ranks than groups, several ranks serve one group: they split its units, or each hold all of them if
    the part is `shared` (keys and values).
    """

    size: int
    unit: int = 1
    groups: int | None = None
    shared: bool = False

    def __post_init__(self) -> None:
        groups = 1 if self.groups is None else self.groups
        if self.size < 0 or self.unit < 1 or groups < 1 or self.size % (self.unit * groups):
            raise ConfigError(
                f"Cannot cut a length of {self.size} into {groups} group(s) of whole units of {self.unit}. "
                "Check the head size and the head counts in the policy."
            )

    def span(self, ranks: int, rank: int) -> tuple[int, int, bool]:
        """The start and stop of a rank's stretch within this part, and whether it is the primary copy."""
        groups = self.size // self.unit if self.groups is None else self.groups
        group_size = self.size // groups if groups else 0
        if groups >= ranks or self.groups is None:
            first, last = _share(groups, ranks, rank)
            return first * group_size, last * group_size, True
        each, extra = divmod(ranks, groups)
        group = max(rank // (each + 1), (rank - extra) // each)
        first_rank, end_rank = _share(ranks, groups, group)
        base = group * group_size
        if self.shared:
            return base, base + group_size, rank == first_rank
        first, last = _share(group_size // self.unit, end_rank - first_rank, rank - first_rank)
        return base + first * self.unit, base + last * self.unit, True


@dataclass(frozen=True, slots=True)
class Cut:
    """A tensor-parallel cut along `dim`. A rank's stretches of the `parts` lie back to back in its local tensor.

    With `pad_to` (a vocabulary), every rank's length is the same multiple of it, and the padding is in no box.
    """

    dim: int
    parts: tuple[Part, ...]
    pad_to: int | None = None

    def __post_init__(self) -> None:
        if self.pad_to is not None and (self.pad_to < 1 or self.parts != (Part(self.size),)):
            raise ConfigError("Only a cut with one plain part can be padded, and only to a positive multiple.")

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    def spans(self, ranks: int, rank: int) -> list[tuple[int, int, bool]]:
        """A rank's stretches of the logical dimension, as (start, stop, primary)."""
        if self.pad_to is not None:
            length = self.local_size(ranks, rank)
            return [(min(self.size, rank * length), min(self.size, (rank + 1) * length), True)]
        spans, base = [], 0
        for part in self.parts:
            start, stop, primary = part.span(ranks, rank)
            spans.append((base + start, base + stop, primary))
            base += part.size
        return spans

    def stretches(self, ranks: int, rank: int) -> Iterator[tuple[int, int, int, bool]]:
        """The same as (start in the logical tensor, start in the local one, length, primary)."""
        offset = 0
        for start, stop, primary in self.spans(ranks, rank):
            yield start, offset, stop - start, primary
            offset += stop - start

    def local_size(self, ranks: int, rank: int) -> int:
        if self.pad_to is not None:
            return -(-self.size // (ranks * self.pad_to)) * self.pad_to
        return sum(stop - start for start, stop, _ in self.spans(ranks, rank))


class Coord(NamedTuple):
    """A rank's place on the mesh."""

    data: int = 0
    tensor: int = 0


@dataclass(frozen=True, slots=True)
class Layout:
    """The rule by which one logical tensor lies on a mesh of `data_size` x `tensor_size` ranks.

    With no `cut` every tensor rank holds a replica, and unless it is `sharded` so does every data rank.
    The shard of a sharded scalar has one row on the first data rank and none on the others. With several `replicas`
    (hybrid sharding), the data ranks form that many groups of adjacent ranks, and each group holds all the rows.
    """

    shape: Shape
    data_size: int = 1
    sharded: bool = True
    tensor_size: int = 1
    cut: Cut | None = None
    replicas: int = 1

    def __post_init__(self) -> None:
        if self.data_size < 1 or self.tensor_size < 1:
            raise ConfigError(f"A mesh needs positive sizes, not {self.data_size} x {self.tensor_size}.")
        if self.replicas < 1 or self.data_size % self.replicas:
            raise ConfigError(f"{self.data_size} data rank(s) do not form {self.replicas} equal groups.")
        cut = self.cut
        if cut is not None and not (0 <= cut.dim < len(self.shape) and self.shape[cut.dim] == cut.size):
            raise ConfigError(
                f"A cut of length {cut.size} along dimension {cut.dim} does not fit the shape {self.shape}. "
                "Check the sizes of the parts in the policy."
            )

    @property
    def shard_size(self) -> int:
        """The data ranks among which ZeRO cuts the rows."""
        return self.data_size // self.replicas

    def coords(self) -> Iterator[Coord]:
        """Every place on the mesh, in rank order: the ranks of a tensor-parallel group are adjacent."""
        return (Coord(data, tensor) for data in range(self.data_size) for tensor in range(self.tensor_size))

    def local_shape(self, coord: Coord) -> Shape:
        """The shape that a rank computes with: after the tensor-parallel cut, before ZeRO's."""
        if self.cut is None:
            return self.shape
        dim = self.cut.dim
        return (*self.shape[:dim], self.cut.local_size(self.tensor_size, coord.tensor), *self.shape[dim + 1 :])

    def rows(self, coord: Coord) -> tuple[int, int]:
        """The start and stop of a rank's shard among the rows of its local tensor."""
        count = self.local_shape(coord)[0] if self.shape else 1
        if not self.sharded:
            return 0, count
        ranks = self.shard_size
        return _row_bound(count, ranks, coord.data % ranks), _row_bound(count, ranks, coord.data % ranks + 1)

    def shard_shape(self, coord: Coord) -> Shape:
        start, stop = self.rows(coord)
        if not self.shape:
            return () if stop > start else (0,)
        return (stop - start, *self.local_shape(coord)[1:])

    def pieces(self, coord: Coord) -> list[Piece]:
        """The boxes that a rank holds, none of them empty."""
        start, stop = self.rows(coord)
        first_replica = coord.data < (self.shard_size if self.sharded else 1)
        if not self.shape:
            scalar = Box((), ())
            return [Piece(scalar, scalar, first_replica and coord.tensor == 0)] if stop > start else []
        held = Box.whole(self.local_shape(coord)).along(0, start, stop)
        shard = Box.whole(held.shape)
        return [
            Piece(common.carried(local, logical), common.carried(held, shard), primary and first_replica)
            for logical, local, primary in self._local_pieces(coord.tensor)
            if (common := local.meet(held)) is not None
        ]

    def _local_pieces(self, tensor_rank: int) -> Iterator[Piece]:
        whole = Box.whole(self.shape)
        if self.cut is None:
            yield Piece(whole, whole, tensor_rank == 0)
            return
        dim = self.cut.dim
        for start, offset, length, primary in self.cut.stretches(self.tensor_size, tensor_rank):
            yield Piece(whole.along(dim, start, start + length), whole.along(dim, offset, offset + length), primary)
