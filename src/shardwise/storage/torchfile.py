"""Any file written by `torch.save`: its objects without their code, and its tensors without their values."""

import io
import os
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import torch

from shardwise.errors import ModelError
from shardwise.layout import Box, Shape
from shardwise.storage.inert import Storage, TensorView, unpickle
from shardwise.storage.tensorfile import SCRATCH_BYTES, Extent, TensorFile, dense_strides
from shardwise.storage.tensors import TensorSpec

_ZIP_HEADER = struct.Struct("<26xHH")  # it ends with the lengths of the two fields between it and the content
_STREAM_MAGIC = 0x1950A86A20F9469CFC6C  # opens the older format, which is a run of pickles and then the values


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """A tensor that is still in its file. No file stays open, since a checkpoint may have thousands."""

    path: Path
    spec: TensorSpec
    extent: Extent

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def is_contiguous(self) -> bool:
        steps = zip(self.shape, self.extent.strides, dense_strides(self.shape), strict=True)
        return all(size < 2 or stride == dense for size, stride, dense in steps)

    def read(self) -> torch.Tensor:
        with _Window(self) as window:
            return window.read("")

    def read_into(self, box: Box, out: torch.Tensor) -> None:
        with _Window(self) as window:
            window.read_into("", box, out)


class _Window(TensorFile):
    def __init__(self, tensor: StoredTensor) -> None:
        self._tensor = tensor
        super().__init__(tensor.path)

    def _index(self, size: int) -> None:
        self.specs[""], self._extents[""] = self._tensor.spec, self._tensor.extent


class TorchFile:
    """Making one finds a truncated archive. In `content` a tensor is a `TensorView`, which `locate` makes readable."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._members: dict[str, zipfile.ZipInfo] = {}
        self._places: dict[str, tuple[int, int]] = {}  # a storage's first byte and its length
        with self._reading() as file:
            self.size = os.fstat(file.fileno()).st_size
            start = file.read(23)
            if start == b"version https://git-lfs":
                raise ModelError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` there.")
            if start.startswith(b"PK"):
                self._members = {item.filename.partition("/")[2]: item for item in zipfile.ZipFile(file).infolist()}
            else:
                file.seek(0)
                self.__dict__["content"] = self._read_stream(file)

    @cached_property
    def content(self) -> Any:
        with self._reading() as file:
            if "byteorder" in self._members and self._member(file, "byteorder") != b"little":
                raise ModelError(f"{self.path} is from a big-endian machine. Load and save it again with PyTorch.")
            return unpickle(io.BytesIO(self._member(file, "data.pkl")))[0]

    def locate(self, view: TensorView) -> StoredTensor:
        start, length = self._place(view.storage)
        size = view.dtype.itemsize
        last = view.offset + sum((count - 1) * stride for count, stride in zip(view.shape, view.strides, strict=True))
        if all(view.shape) and (last + 1) * size > length:
            raise self._damaged("a tensor reaches past its values")
        extent = Extent(start + view.offset * size, view.strides)
        return StoredTensor(self.path, TensorSpec(view.shape, view.dtype), extent)

    @property
    def compressed(self) -> bool:
        return any(item.compress_type != zipfile.ZIP_STORED for item in self._members.values())

    @property
    def checksummed(self) -> bool:
        """Not in the older format, nor where `torch.save` was told to leave checksums out."""
        return "data.pkl" in self._members and self._members["data.pkl"].CRC != 0

    def verify(self, part: int = 0, parts: int = 1) -> None:
        """Read the archive's records, or one of several equal shares of them, and hold them against their checksums."""
        names = sorted(self._members, key=lambda name: -self._members[name].file_size)
        with self._reading() as file:
            for name in names[part::parts]:
                for _ in self._chunks(file, name):
                    pass

    def _member(self, file: BinaryIO, name: str) -> bytes:
        return b"".join(self._chunks(file, name))

    def _chunks(self, file: BinaryIO, name: str) -> Iterator[bytes]:
        item, checksum = self._members[name], 0
        file.seek(self._start_of(file, item))
        for done in range(0, item.file_size, SCRATCH_BYTES):
            chunk = file.read(min(SCRATCH_BYTES, item.file_size - done))
            checksum = zlib.crc32(chunk, checksum)
            yield chunk
        if self.checksummed and checksum != item.CRC:
            raise self._damaged(f"its record {name} does not match its checksum")

    def _start_of(self, file: BinaryIO, item: zipfile.ZipInfo) -> int:
        if item.compress_type != zipfile.ZIP_STORED:
            raise ModelError(f"{self.path} was zipped anew with compression. Use the file as torch.save wrote it.")
        header = os.pread(file.fileno(), _ZIP_HEADER.size, item.header_offset)
        return item.header_offset + _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack(header))

    def _place(self, storage: Storage) -> tuple[int, int]:
        if storage.key not in self._places:
            with self._reading() as file:
                item = self._members[f"data/{storage.key}"]
                self._places[storage.key] = self._start_of(file, item), item.file_size
        return self._places[storage.key]

    def _read_stream(self, file: BinaryIO) -> Any:
        magic, _, machine = (unpickle(file)[0] for _ in range(3))
        if magic != _STREAM_MAGIC or not machine["little_endian"]:
            raise ValueError("not a stream that this machine's torch.save would write")
        content, storages = unpickle(file)
        keys, end = unpickle(file)[0], file.tell()
        for key in keys:
            self._places[key] = end + 8, storages[key].nbytes  # after a count of its elements
            end += 8 + storages[key].nbytes
        if end > self.size:
            raise self._damaged("it is truncated")
        return content

    @contextmanager
    def _reading(self) -> Iterator[BinaryIO]:
        try:
            with self.path.open("rb") as file:
                yield file
        except ModelError:
            raise
        except OSError as error:
            raise ModelError(f"Cannot read {self.path}: {error.strerror or error}. Restore the file.") from error
        except Exception as error:  # a damaged archive or pickle fails in any way at all
            raise self._damaged("it is truncated, or was not written by torch.save") from error

    def _damaged(self, cause: str) -> ModelError:
        return ModelError(f"{self.path} is damaged: {cause}. Restore it from a copy.")
