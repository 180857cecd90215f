"""Which values of a logical tensor share a step, and where a rank finds them among its own."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from shardwise.formats import row_blocks
from shardwise.layout import Box, Piece, Shape

_Index = TypeVar("_Index", int, Tensor)


@dataclass(frozen=True)
class Groups:
    """The flattened tensor is a row of lines, and each line is cut into groups. Its last group may be shorter."""

    shape: Shape
    line: int
    size: int  # at most `line`
    transposed: bool = False  # of a matrix: it is its transpose that is flattened

    @classmethod
    def runs(cls, shape: Shape, count: int) -> Groups:
        return cls(shape, math.prod(shape), -(-math.prod(shape) // count))

    @classmethod
    def along_inputs(cls, shape: Shape, inputs: int, size: int, transposed: bool) -> Groups:
        return cls(shape, inputs, min(size, inputs), transposed)

    @property
    def count(self) -> int:
        return self.of(math.prod(self.shape) - 1) + 1

    def of(self, index: _Index) -> _Index:
        """The group at a place in the flattened tensor."""
        if self.line % self.size == 0:
            return index // self.size
        return index // self.line * -(-self.line // self.size) + index % self.line // self.size


class Patch(NamedTuple):
    """Some of a shard's values, as [rows, cells, width]. No cell is in two groups, so most work is done by cell."""

    rows: slice
    columns: slice
    row_length: int  # of the shard, seen as a matrix
    transposed: bool
    width: int
    starts: Tensor  # [rows, cells, 1], places in the flattened tensor
    groups: Tensor  # the same shape, counted from the first of `ShardGroups.span`

    def view(self, shard: Tensor) -> Tensor:
        matrix = shard.view(-1, self.row_length)
        return (matrix.T if self.transposed else matrix)[self.rows, self.columns].unflatten(1, (-1, self.width))


class _Rectangle(NamedTuple):
    """A piece, with the logical tensor and the shard both seen as matrices."""

    logical: Box
    local: Box
    columns: int  # of the logical matrix
    row_length: int
    primary: bool

    @property
    def ends(self) -> tuple[int, int]:
        """The places of its first and its last value."""
        (top, left), (bottom, right) = self.logical.start, self.logical.stop
        return top * self.columns + left, (bottom - 1) * self.columns + right - 1


class ShardGroups:
    """The pieces of a logical tensor that lie in one contiguous shard."""

    def __init__(self, groups: Groups, pieces: Sequence[Piece], shard_shape: Shape) -> None:
        self.groups = groups
        self._rectangles = [_rectangle(groups, piece, shard_shape) for piece in pieces]
        ends = [groups.of(end) for each in self._rectangles for end in each.ends]
        self.span = slice(min(ends, default=0), max(ends, default=-1) + 1)  # it touches no other groups

    @classmethod
    def of_box(cls, groups: Groups, box: Box) -> ShardGroups:
        return cls(groups, [Piece(box, Box.whole(box.shape))], box.shape)

    def splits_groups(self) -> bool:
        """Whether one of its groups has values outside a piece."""
        for each in self._rectangles:
            (first, last), (height, width) = each.ends, each.logical.shape
            starts = torch.arange(1 if width == each.columns else height, device="cpu") * each.columns + first
            edges = torch.cat([starts, starts + (last + 1 - first if width == each.columns else width)])
            if (edges % self.groups.line % self.groups.size).any():
                return True
        return False

    def patches(self, device: torch.device, primary_only: bool = False) -> Iterator[Patch]:
        groups = self.groups
        for logical, local, columns, row_length, primary in self._rectangles:
            if primary_only and not primary:
                continue
            (top, left), right, shift = logical.start, logical.stop[1], local.start[0]
            width = math.gcd(groups.size, groups.line, columns, left, right)
            cells = torch.arange(left, right, width, device=device)[:, None]
            for start, stop in row_blocks(logical.shape[0], logical.shape[1], device):
                starts = torch.arange(top + start, top + stop, device=device)[:, None, None] * columns + cells
                place = slice(shift + start, shift + stop), local.slices[1], row_length, groups.transposed
                yield Patch(*place, width, starts, groups.of(starts) - self.span.start)


def _rectangle(groups: Groups, piece: Piece, shard_shape: Shape) -> _Rectangle:
    shape = groups.shape
    if groups.transposed:
        logical, local = (Box(box.start[::-1], box.stop[::-1]) for box in (piece.logical, piece.local))
        return _Rectangle(logical, local, shape[0], shard_shape[1], piece.primary)
    # Besides the rows, at most one dimension is cut. The columns begin there.
    cut = (dim for dim in range(1, len(shape)) if not piece.logical.shape[dim] == shard_shape[dim] == shape[dim])
    dim = next(cut, 1)
    middle, inner = math.prod(shape[1:dim]), math.prod(shape[dim + 1 :])
    logical, local = (
        Box((box.start[0] * middle, box.start[dim] * inner), (box.stop[0] * middle, box.stop[dim] * inner))
        for box in (piece.logical, piece.local)
    )
    return _Rectangle(logical, local, shape[dim] * inner, shard_shape[dim] * inner, piece.primary)
