"""Which boxes of a logical tensor a rank holds. Pure arithmetic: no tensor and no process group.

A *logical* tensor has the name and shape that it has in the plain model's `state_dict()`. Its `Layout` is a list of
splits, each over axes of the mesh. A `Cut`, as in tensor parallelism, gives each rank a *local* tensor to compute with.
ZeRO then splits the local tensor by rows into *shards*. Along the axes that no split names, the ranks hold replicas.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from shardwise.errors import ConfigError

Shape = tuple[int, ...]
Axes = tuple[str, ...]

REPLICA, SHARD, SEQUENCE, EXPERT, TENSOR = "replica", "shard", "sequence", "expert", "tensor"
DATA: Axes = (REPLICA, SHARD)  # the axes that split the batch
SHARDING: Axes = (SHARD, SEQUENCE)  # those over which ZeRO shards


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


def even_share(count: int, ranks: int, rank: int) -> tuple[int, int]:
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
            first, last = even_share(groups, ranks, rank)
            return first * group_size, last * group_size, True
        each, extra = divmod(ranks, groups)
        group = max(rank // (each + 1), (rank - extra) // each)
        first_rank, end_rank = even_share(ranks, groups, group)
        base = group * group_size
        if self.shared:
            return base, base + group_size, rank == first_rank
        first, last = even_share(group_size // self.unit, end_rank - first_rank, rank - first_rank)
        return base + first * self.unit, base + last * self.unit, True


@dataclass(frozen=True, slots=True)
class Cut:
    """A cut along `dim`. A rank's stretches of the `parts` lie back to back in its local tensor.

    With `pad_to` (a vocabulary), every rank's length is the same multiple of it, and the padding is in no box. With
    an `owner` (one expert's weight), that rank has it all.
    """

    dim: int
    parts: tuple[Part, ...]
    pad_to: int | None = None
    owner: int | None = None

    def __post_init__(self) -> None:
        if self.pad_to is not None and (self.pad_to < 1 or self.parts != (Part(self.size),)):
            raise ConfigError("Only a cut with one plain part can be padded, and only to a positive multiple.")

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    def spans(self, ranks: int, rank: int) -> list[tuple[int, int, bool]]:
        """A rank's stretches of the logical dimension, as (start, stop, primary)."""
        if self.owner is not None:
            return [(0, self.size * (rank == self.owner), True)]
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


@dataclass(frozen=True, slots=True)
class MeshShape:
    """Ranks on a grid with named axes. Those along the last are adjacent, and an axis that is not named has size 1."""

    axes: tuple[tuple[str, int], ...] = ()

    @classmethod
    def of(cls, **sizes: int) -> MeshShape:
        if min(sizes.values(), default=1) < 1:
            raise ConfigError(f"A mesh needs positive sizes, not {sizes}.")
        return cls(tuple((name, size) for name, size in sizes.items() if size > 1))

    @property
    def ranks(self) -> int:
        return math.prod(size for _, size in self.axes)

    @property
    def cut_axis(self) -> str:
        """Experts lie on a mesh of their own, and nothing else does."""
        return EXPERT if self.size(EXPERT) > 1 else TENSOR

    def with_experts(self, size: int) -> MeshShape:
        """The same ranks, with the axis `expert` carved out of all but `tensor`, the innermost first."""
        shards, replicas = self.size(*SHARDING), self.size(REPLICA)
        if shards * replicas % size or max(shards, size) % min(shards, size):
            fitting = [n for n in range(1, shards * replicas + 1) if shards * replicas % n == 0]
            fitting = [n for n in fitting if max(shards, n) % min(shards, n) == 0]
            raise ConfigError(
                f"Expert-parallel size {size} does not fit {replicas} group(s) of {shards} rank(s) that shard the "
                f"model. Use one of {', '.join(map(str, fitting))}."
            )
        left = max(1, shards // size)
        outer = shards * replicas // (left * size)
        return MeshShape.of(replica=outer, shard=left, expert=size, tensor=self.size(TENSOR))

    def other(self, *names: str) -> Axes:
        return tuple(name for name, _ in self.axes if name not in names)

    def size(self, *names: str) -> int:
        return math.prod(size for size, _ in self._strides(names))

    def index(self, rank: int, *names: str) -> int:
        """A rank's place among those that differ from it only along these axes."""
        index = 0
        for size, stride in reversed(self._strides(names)):
            index = index * size + rank // stride % size
        return index

    def member(self, rank: int, index: int, *names: str) -> int:
        """The rank that has this place among them."""
        for size, stride in self._strides(names):
            index, place = divmod(index, size)
            rank += (place - rank // stride % size) * stride
        return rank

    def groups(self, *names: str) -> tuple[tuple[int, ...], ...]:
        firsts = (rank for rank in range(self.ranks) if not self.index(rank, *names))
        return tuple(tuple(self.member(first, i, *names) for i in range(self.size(*names))) for first in firsts)

    def span(self, *names: str) -> int:
        """The fewest adjacent ranks that hold whole groups along these axes."""
        return max((size * stride for size, stride in self._strides(names)), default=1)

    def _strides(self, names: Axes) -> list[tuple[int, int]]:
        """Of these axes, from the last to the first: the size, and the ranks between two neighbours."""
        found, stride = [], 1
        for name, size in reversed(self.axes):
            if name in names:
                found.append((size, stride))
            stride *= size
        return found


class Split(NamedTuple):
    """Divides what the splits before it left a rank. With no `cut` it is ZeRO's: by rows, the last ranks maybe none."""

    axes: Axes
    cut: Cut | None = None

    def apply(self, shape: Shape, ranks: int, index: int) -> tuple[Shape, list[Piece]]:
        """The shape of a rank's part, and the boxes of `shape` that it holds."""
        if self.cut is None:
            each = -(-shape[0] // ranks)
            start, stop = min(shape[0], index * each), min(shape[0], (index + 1) * each)
            dim, length, stretches = 0, stop - start, iter([(start, 0, stop - start, True)])
        else:
            dim, length, stretches = self.cut.dim, self.cut.local_size(ranks, index), self.cut.stretches(ranks, index)
        whole = Box.whole(shape)
        return whole.along(dim, 0, length).stop, [
            Piece(whole.along(dim, start, start + size), whole.along(dim, offset, offset + size), primary)
            for start, offset, size, primary in stretches
        ]


@dataclass(frozen=True, slots=True)
class Layout:
    """The rule by which one logical tensor lies on a mesh. ZeRO's split comes last, and takes a scalar for one row."""

    shape: Shape
    mesh: MeshShape = MeshShape()
    splits: tuple[Split, ...] = ()

    @classmethod
    def of(
        cls, shape: Iterable[int], mesh: MeshShape, cut: Cut | None = None, shard_axes: Axes | None = None
    ) -> Layout:
        """Cut, and then sharded, or either, or neither."""
        splits = [Split((mesh.cut_axis,), cut)] * (cut is not None) + [Split(shard_axes or ())] * (
            shard_axes is not None
        )
        return cls(tuple(shape), mesh, tuple(splits))

    def __post_init__(self) -> None:
        for _, cut in self.splits:
            if cut is not None and not (0 <= cut.dim < len(self.shape) and self.shape[cut.dim] == cut.size):
                raise ConfigError(
                    f"A cut of length {cut.size} along dimension {cut.dim} does not fit the shape {self.shape}. "
                    "Check the sizes of the parts in the policy."
                )

    @property
    def cut(self) -> Cut | None:
        """That of tensor or expert parallelism."""
        return next((cut for _, cut in self.splits if cut is not None), None)

    @property
    def sharded(self) -> bool:
        return bool(self.splits) and self.splits[-1].cut is None

    @property
    def shard_size(self) -> int:
        return self.mesh.size(*self.splits[-1].axes) if self.sharded else 1

    @property
    def unsharded(self) -> Layout:
        """That of the local tensors, which the ranks compute with."""
        return replace(self, splits=self.splits[:-1]) if self.sharded else self

    def shard_shape(self, rank: int) -> Shape:
        shape, _ = self._held(rank)
        return shape if self.shape or shape == (0,) else ()

    def pieces(self, rank: int) -> list[Piece]:
        """The boxes that a rank holds, none of them empty."""
        _, pieces = self._held(rank)
        return pieces if self.shape else [Piece(Box((), ()), Box((), ()), piece.primary) for piece in pieces]

    def holders(self, box: Box) -> list[int]:
        """Ranks whose primary pieces cover `box`. The cost does not grow with the number of shards."""
        if not self.splits or not self.shape:
            return [0]
        (axes, cut), before = self.splits[-1], replace(self, splits=self.splits[:-1])
        ranks, found = self.mesh.size(*axes), []
        for rank in before.holders(box):
            places = set() if cut is None else set(range(ranks))
            shape, pieces = before._held(rank)
            for piece in pieces if cut is None else ():
                if piece.primary and (common := piece.logical.meet(box)) is not None:
                    rows, each = common.carried(piece.logical, piece.local), -(-shape[0] // ranks)
                    places.update(range(rows.start[0] // each, (rows.stop[0] - 1) // each + 1))
            found += [self.mesh.member(rank, place, *axes) for place in sorted(places)]
        return found

    def _held(self, rank: int) -> tuple[Shape, list[Piece]]:
        mesh, shape = self.mesh, self.shape or (1,)
        replica = mesh.index(rank, *mesh.other(*(name for axes, _ in self.splits for name in axes)))
        whole = Box.whole(shape)
        pieces = [Piece(whole, whole, replica == 0)] * all(shape)
        for split in self.splits:
            shape, taken = split.apply(shape, mesh.size(*split.axes), mesh.index(rank, *split.axes))
            pieces = [
                Piece(common.carried(old, logical), common.carried(part.logical, part.local), primary and part.primary)
                for part in taken
                for logical, old, primary in pieces
                if (common := old.meet(part.logical)) is not None
            ]
        return shape, pieces
