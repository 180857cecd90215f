"""One rank's file: safetensors in which every chunk of every tensor has a checksum, so a partial read is checked too.

The checksums are a tensor of the file. The manifest holds the file's size and a digest of its header and checksums.
"""

import ctypes
import errno
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from shardwise.checkpoint.contents import DamageError
from shardwise.errors import CheckpointError, ModelError
from shardwise.layout import Box, Shape
from shardwise.storage import SafetensorsReader, SafetensorsWriter, TensorSpec
from shardwise.storage.location import Location
from shardwise.storage.tensorfile import SCRATCH_BYTES, bytes_of

CHUNK_BYTES = 256 << 10
CHECKSUMS = "checksums"
DAMAGE_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EIO)
_CHUNKS_A_CALL = 4  # few enough to be still in the cache between the hash and the system call
_WRITE_BACK_BYTES = 8 << 20
_START_WRITING = 2  # SYNC_FILE_RANGE_WRITE
_sync_file_range: Any = getattr(ctypes.CDLL(None), "sync_file_range", None)


class FileRecord(NamedTuple):
    """What the manifest says of a file."""

    name: str
    size: int
    digest: str


def write_rank_file(
    path: Path, specs: Mapping[str, TensorSpec], fetch: Callable[[str], torch.Tensor], chunk_bytes: int = CHUNK_BYTES
) -> FileRecord:
    """Asks for one tensor at a time, and returns when the file is on disk. After a failure the file is gone."""
    try:
        with _Writer(path, specs, chunk_bytes) as writer:
            for name in writer.order:
                writer.write(name, fetch(name))
            return writer.finish()
    except ModelError as error:
        raise CheckpointError(str(error)) from error


class _Writer(SafetensorsWriter):
    def __init__(self, path: Path, specs: Mapping[str, TensorSpec], chunk_bytes: int) -> None:
        count = sum(-(-spec.nbytes // chunk_bytes) for spec in specs.values())
        super().__init__(path, {CHECKSUMS: TensorSpec((count,), torch.uint64), **specs}, {"format": "pt"})
        self.order = sorted(specs, key=lambda name: self._waiting[name][0])
        self._size = len(self._head) + sum(spec.nbytes for _, spec in self._waiting.values())
        self._chunk_bytes, self._sums, self._hashing = chunk_bytes, list[int](), True
        self._written_back = 0

    def finish(self) -> FileRecord:
        sums, self._hashing = np.array(self._sums, dtype="<u8"), False
        self.write(CHECKSUMS, torch.from_numpy(sums))
        return FileRecord(self.path.name, self._size, xxh3_64_hexdigest(self._head + sums.tobytes()))

    def _write_at(self, offset: int, memory: memoryview) -> None:
        if not self._hashing:
            super()._write_at(offset, memory)
            return
        chunk = self._chunk_bytes
        for start in range(0, len(memory), chunk * _CHUNKS_A_CALL):
            part = memory[start : start + chunk * _CHUNKS_A_CALL]
            self._sums += [xxh3_64_intdigest(part[at : at + chunk]) for at in range(0, len(part), chunk)]
            super()._write_at(offset + start, part)
            self._write_back(offset + start + len(part))

    def _write_back(self, end: int) -> None:
        """Sets the disk to work while we hash and copy, which leaves the closing fsync little to do."""
        end -= end % _WRITE_BACK_BYTES
        if _sync_file_range is not None and end > self._written_back:
            stretch = ctypes.c_int64(self._written_back), ctypes.c_int64(end - self._written_back)
            _sync_file_range(self._file.fileno(), *stretch, _START_WRITING)
            self._written_back = end


def unreadable(path: Location, error: OSError) -> CheckpointError:
    """A missing file or a bad block is damage. A refusal is not, and must not send a run back to an older save."""
    if error.errno in DAMAGE_ERRNOS:
        return DamageError.of(path, "it is missing" if error.errno == errno.ENOENT else os.strerror(error.errno))
    return CheckpointError(
        f"Cannot read {path}: {error.strerror or error}. Check its permissions and the disk it is on."
    )


class RankFile(SafetensorsReader):
    """Hands out no byte that it has not checked."""

    _bytes_a_call = 0  # at most; by default a few chunks

    def __init__(self, folder: Any, record: FileRecord, chunk_bytes: int) -> None:
        self._record, self._chunk_bytes = record, chunk_bytes
        self._step = chunk_bytes * max(_CHUNKS_A_CALL, self._bytes_a_call // chunk_bytes)
        self._edge: tuple[str, int, bytearray] | None = None  # the last chunk of which only a part was wanted
        with self._reading():
            super().__init__(folder / record.name)

    def read_into(self, name: str, box: Box, out: torch.Tensor) -> None:
        if box.numel:
            strides = self._extents[name].strides
            with self._reading():
                self._read_strided(name, sum(map(int.__mul__, box.start, strides)), strides, out.detach())

    def expect(self, name: str, spec: TensorSpec | None = None) -> None:
        if name not in self.specs or spec not in (None, self.specs[name]):
            raise DamageError.of(self.path, f"it lacks {name} as the manifest describes it")

    def verify(self, advance: Callable[[int], None] | None = None, prefix: str = "") -> None:
        """Checks the tensors whose names start with `prefix`, and tells `advance` each one's size."""
        scratch = memoryview(bytearray(min(self._step, self._record.size)))
        with self._reading():
            for name in (name for name in self._first_sum if name.startswith(prefix)):
                size = self.specs[name].nbytes
                for start in range(0, size, len(scratch)):
                    self._read_checked(name, start, scratch[: size - start])
                if advance is not None:
                    advance(size)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except ModelError as error:
            if isinstance(error.__cause__, OSError):
                raise unreadable(self.path, error.__cause__) from error
            if isinstance(error.__cause__, MemoryError):
                raise CheckpointError(str(error)) from error
            raise DamageError.of(self.path, "its header is not as it was written") from error

    def _damaged(self, cause: str) -> Any:
        return DamageError.of(self.path, cause)

    def _index(self, size: int) -> None:
        if size != self._record.size:
            cause = "it is truncated, with" if size < self._record.size else "it has"
            raise self._damaged(f"{cause} {size} bytes where {self._record.size} were written")
        super()._index(size)
        self.expect(CHECKSUMS)
        head = self._bytes(0, min(extent.offset for extent in self._extents.values()))
        sums = self._bytes(self._extents[CHECKSUMS].offset, self.specs[CHECKSUMS].nbytes)
        if xxh3_64_hexdigest(head + sums) != self._record.digest:
            raise self._damaged("its header or its checksums are not those that the manifest records")
        self._first_sum, count = {}, 0
        for name in sorted(self.specs.keys() - {CHECKSUMS}, key=lambda name: self._extents[name].offset):
            self._first_sum[name] = count
            count += -(-self.specs[name].nbytes // self._chunk_bytes)
        if len(sums) != 8 * count:
            raise self._damaged("it does not have one checksum for each chunk")
        self._sums = np.frombuffer(sums, dtype="<u8")

    def _read_strided(self, name: str, first: int, strides: Shape, out: torch.Tensor) -> None:
        """`out` gets the elements that lie at these strides from element `first` on."""
        dtype = self.specs[name].dtype
        span = 1 + sum((size - 1) * stride for size, stride in zip(out.shape, strides, strict=True))
        if span == out.numel() and out.is_cpu and out.dtype == dtype and out.is_contiguous():
            self._read_checked(name, first * dtype.itemsize, bytes_of(out))
            return
        dim = next((dim for dim, size in enumerate(out.shape) if size > 1), 0)
        stride = strides[dim] if strides else 1
        skips_chunks = span > out.numel() and stride * dtype.itemsize > 2 * self._chunk_bytes
        if skips_chunks or span * dtype.itemsize > SCRATCH_BYTES:
            step = 1 if skips_chunks else max(1, SCRATCH_BYTES // (stride * dtype.itemsize))
            for index, slab in enumerate(out.split(step, dim)):
                self._read_strided(name, first + index * step * stride, strides, slab)
            return
        scratch = torch.empty(span, dtype=dtype, device="cpu")
        self._read_checked(name, first * dtype.itemsize, bytes_of(scratch))
        out.copy_(scratch.as_strided(out.shape, strides))

    def _read_checked(self, name: str, start: int, memory: memoryview) -> None:
        """Whole chunks go straight to `memory`. One that is wanted in part is read aside, to be checked whole."""
        chunk, size = self._chunk_bytes, self.specs[name].nbytes
        while len(memory):
            number, skip = divmod(start, chunk)
            length = min(chunk, size - number * chunk)
            if skip == 0 and len(memory) >= length:
                count = len(memory) if start + len(memory) == size else len(memory) // chunk * chunk
                count = min(count, self._step)
                self._read_chunks(name, number, memory[:count])
            else:
                if self._edge is None or self._edge[:2] != (name, number):
                    whole = bytearray(length)
                    self._read_chunks(name, number, memoryview(whole))
                    self._edge = name, number, whole
                count = min(len(memory), length - skip)
                memory[:count] = memoryview(self._edge[2])[skip : skip + count]
            start, memory = start + count, memory[count:]

    def _read_chunks(self, name: str, number: int, memory: memoryview) -> None:
        chunk = self._chunk_bytes
        offset = self._extents[name].offset + number * chunk
        self._read_exactly(offset, memory)
        for index, at in enumerate(range(0, len(memory), chunk), self._first_sum[name] + number):
            if xxh3_64_intdigest(memory[at : at + chunk]) != self._sums.item(index):
                raise self._damaged(f"the chunk at byte {offset + at}, in {name}, does not match its checksum")
