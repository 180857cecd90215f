"""Tensors that were flattened and cut into stretches, read as boxes."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Protocol

import torch

from shardwise.layout import Box, Shape
from shardwise.storage.tensorfile import Extent, dense_strides
from shardwise.storage.tensors import TensorSpec
from shardwise.storage.torchfile import StoredTensor


class Values(Protocol):
    """A logical tensor's values, wherever they lie."""

    @property
    def dtype(self) -> torch.dtype: ...

    def read_box(self, shape: Shape, box: Box, out: torch.Tensor) -> None: ...


@dataclass(frozen=True, slots=True)
class Unsplit:
    """One stored tensor with the right elements in the right order, and any shape."""

    tensor: StoredTensor

    @property
    def dtype(self) -> torch.dtype:
        return self.tensor.spec.dtype

    def read_box(self, shape: Shape, box: Box, out: torch.Tensor) -> None:
        if shape == self.tensor.shape:
            self.tensor.read_into(box, out)
        elif self.tensor.is_contiguous:
            _read_stretch(self.tensor, 0, 0, math.prod(shape), shape, box, out)
        else:
            out.copy_(self.tensor.read().reshape(shape)[box.slices])


class Joined:
    """The ranks' buffers end to end, as ZeRO stages 1 and 2 cut a parameter group."""

    def __init__(self, buffers: Sequence[StoredTensor]) -> None:
        self.buffers = buffers
        self.bounds = [0, *accumulate(math.prod(buffer.shape) for buffer in buffers)]


@dataclass(frozen=True, slots=True)
class Span:
    """The tensor that starts `offset` elements into joined buffers. It may straddle several."""

    joined: Joined
    offset: int

    @property
    def dtype(self) -> torch.dtype:
        return self.joined.buffers[0].spec.dtype

    def read_box(self, shape: Shape, box: Box, out: torch.Tensor) -> None:
        bounds, (first, last) = self.joined.bounds, _flat_ends(shape, box)
        for rank in range(bisect_right(bounds, self.offset + first) - 1, bisect_right(bounds, self.offset + last)):
            start, stop = max(0, bounds[rank] - self.offset), min(math.prod(shape), bounds[rank + 1] - self.offset)
            _read_stretch(self.joined.buffers[rank], self.offset + start - bounds[rank], start, stop, shape, box, out)


@dataclass(frozen=True, slots=True)
class Dealt:
    """A tensor cut into one equal piece for each rank, as stage 3 does. Each lies `offset` elements into a buffer."""

    buffers: Sequence[StoredTensor]
    offset: int

    @property
    def dtype(self) -> torch.dtype:
        return self.buffers[0].spec.dtype

    def read_box(self, shape: Shape, box: Box, out: torch.Tensor) -> None:
        size, (first, last) = piece_size(shape, len(self.buffers)), _flat_ends(shape, box)
        for rank in range(first // size, last // size + 1):
            stop = min(math.prod(shape), (rank + 1) * size)
            _read_stretch(self.buffers[rank], self.offset, rank * size, stop, shape, box, out)


def piece_size(shape: Shape, ranks: int) -> int:
    return -(-math.prod(shape) // ranks)


def boxes_of_stretch(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """The few boxes that tile the elements from `start` up to `stop` of a flattened tensor."""
    if start >= stop:
        return
    if not shape:
        yield Box((), ())
        return
    row = math.prod(shape[1:])
    first_whole, end_whole = -(-start // row), stop // row
    if first_whole < end_whole:
        yield Box.whole(shape).along(0, first_whole, end_whole)
    for index in {start // row, (stop - 1) // row}:
        if not first_whole <= index < end_whole:
            for part in boxes_of_stretch(shape[1:], max(0, start - index * row), min(row, stop - index * row)):
                yield Box((index, *part.start), (index + 1, *part.stop))


def _flat_ends(shape: Shape, box: Box) -> tuple[int, int]:
    """The flat indices of a box's first and last elements."""
    strides = dense_strides(shape)
    return sum(map(int.__mul__, box.start, strides)), sum(map(int.__mul__, box.stop, strides)) - sum(strides)


def _read_stretch(
    buffer: StoredTensor, at: int, start: int, stop: int, shape: Shape, box: Box, out: torch.Tensor
) -> None:
    """Fill what `box` has of the elements from `start` up to `stop`, which lie from element `at` of `buffer`."""
    dtype = buffer.spec.dtype
    # Where the tensor would begin if all of it were in this file. Only the stretch is ever read.
    origin = buffer.extent.offset + (at - start) * dtype.itemsize
    tensor = StoredTensor(buffer.path, TensorSpec(shape, dtype), Extent(origin, dense_strides(shape)))
    for part in boxes_of_stretch(shape, start, stop):
        if (common := part.meet(box)) is not None:
            tensor.read_into(common, out[common.carried(box, Box.whole(box.shape)).slices])
