"""Reading boxes of tensors that lie uncompressed in a file.

Reads are `pread` calls and not a memory map, so no page of the file counts as this process's memory.
"""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from shardwise.errors import ModelError, UsageError
from shardwise.layout import Box, Shape
from shardwise.storage.tensors import Tensors

SCRATCH_BYTES = 4 << 20  # bounds the extra memory of a read that converts dtype, device or strides
_CACHED_BYTES = 1 << 20  # what is read aside is converted while it is still in the processor's cache


@dataclass(frozen=True, slots=True)
class Extent:
    """Where a tensor lies: the byte at which it starts, and its strides in elements."""

    offset: int
    strides: Shape


def dense_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor, not a copy."""
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


class TensorFile(Tensors):
    """An open file. A format's subclass fills in `specs` and `_extents`."""

    def __init__(self, path: Path) -> None:
        self.path, self.specs = path, {}
        self._extents: dict[str, Extent] = {}
        size = self._open()
        try:
            self._index(size)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._file.close()

    def extent(self, name: str) -> Extent:
        return self._extents[name]

    def read_into(self, name: str, box: Box, out: torch.Tensor) -> None:
        (shape, dtype), extent = self.specs[name], self._extents[name]
        inside = len(shape) == len(box.start) and Box.whole(shape).meet(box) == box
        if tuple(out.shape) != box.shape or (box.numel and not inside):
            raise UsageError(f"Cannot read {box} of {name}, of shape {shape}, into a shape of {tuple(out.shape)}.")
        if box.numel == 0:
            return
        first = extent.offset + dtype.itemsize * sum(map(int.__mul__, box.start, extent.strides))
        # Go through the dimensions in the file's order, so that a transposed tensor is read in long runs too.
        order = sorted(range(len(shape)), key=lambda dim: -extent.strides[dim])
        strides = tuple(extent.strides[dim] for dim in order)
        out = out.detach().permute(order)
        if out.is_cpu and out.dtype == dtype and out.is_contiguous():
            self._read_runs(first, strides, out)
            return
        limit = max(1, min(SCRATCH_BYTES, _CACHED_BYTES) // dtype.itemsize)
        room = torch.empty(min(limit, out.numel()), dtype=dtype, device="cpu")
        for skipped, part in _parts(out, strides, limit):
            scratch = room[: part.numel()].view(part.shape)
            self._read_runs(first + skipped * dtype.itemsize, strides, scratch)
            part.copy_(scratch)

    def _open(self) -> int:
        """Returns the file's size."""
        try:
            self._file = self.path.open("rb", buffering=0)
        except OSError as error:
            remedy = "Restore the file or download it again."
            raise ModelError(f"Cannot open {self.path}: {error.strerror}. {remedy}") from error
        return os.fstat(self._file.fileno()).st_size

    def _index(self, size: int) -> None:
        raise NotImplementedError

    def _damaged(self, cause: str) -> ModelError:
        with self.path.open("rb") as file:
            if file.read(23) == b"version https://git-lfs":
                return ModelError(f"{self.path} is a Git LFS pointer, not the weights. Run `git lfs pull` there.")
        return ModelError(f"{self.path} is damaged: {cause}. Download or write it again.")

    def _read_runs(self, first: int, strides: Shape, out: torch.Tensor) -> None:
        """Fill a contiguous tensor with one read for each stretch that is contiguous in the file as well."""
        outer, run = out.ndim, 1
        while outer and (strides[outer - 1] == run or out.shape[outer - 1] == 1):
            outer -= 1
            run *= out.shape[outer]
        starts = np.array([first], dtype=np.int64)
        for size, stride in zip(out.shape[:outer], strides, strict=False):
            starts = np.add.outer(starts, np.arange(size) * stride * out.itemsize).ravel()
        memory, length = bytes_of(out), run * out.itemsize
        if len(starts) == 1:
            self._read_exactly(first, memory)
            return
        # A cut along the columns takes a call for each row, so this loop does nothing else while all goes well.
        descriptor, at = self._file.fileno(), 0
        for start in starts.tolist():
            try:
                count = os.preadv(descriptor, (memory[at : at + length],), start)
            except OSError:
                count = 0
            if count < length:
                self._read_exactly(start + count, memory[at + count : at + length])
            at += length

    def _bytes(self, offset: int, count: int) -> bytearray:
        content = bytearray(count)
        self._read_exactly(offset, memoryview(content))
        return content

    def _read_exactly(self, offset: int, memory: memoryview) -> None:
        while len(memory):
            try:
                count = os.preadv(self._file.fileno(), [memory[: 1 << 30]], offset)
            except OSError as error:
                raise ModelError(f"Cannot read {self.path}: {error.strerror}. Check the disk it is on.") from error
            if count == 0:
                raise self._damaged(f"it is truncated before byte {offset + len(memory)}")
            offset, memory = offset + count, memory[count:]


def _parts(out: torch.Tensor, strides: Shape, limit: int, dim: int = 0) -> Iterator[tuple[int, torch.Tensor]]:
    """Views of at most `limit` elements that tile `out`, each with how many elements later it starts in the file."""
    if out.numel() <= limit:
        yield 0, out
        return
    step = max(1, limit // (out.numel() // out.shape[dim]))
    for index, slab in enumerate(out.split(step, dim)):
        for skipped, part in _parts(slab, strides, limit, dim + 1):
            yield index * step * strides[dim] + skipped, part
