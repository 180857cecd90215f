"""The safetensors format: a length, a JSON header, then the tensors back to back.

The `safetensors` package parses and checks the header. Values are moved here: the package reads only into tensors of
its own making, where a rank fills its shard in place, and it wants every tensor at once to write a file.
"""

import json
import os
from collections.abc import Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open

from shardwise.errors import ModelError, UsageError
from shardwise.layout import Shape
from shardwise.storage.durable import writing
from shardwise.storage.tensorfile import Extent, TensorFile, bytes_of, dense_strides
from shardwise.storage.tensors import TensorSpec

_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


class SafetensorsReader(TensorFile):
    """Opening checks the header against the file's size, so a truncated file is found before any value is read."""

    def _index(self, size: int) -> None:
        length = int.from_bytes(self._bytes(0, _LENGTH_BYTES), "little")
        if length > _MAX_HEADER_BYTES:
            raise self._damaged("it does not start with a safetensors header")
        end = _LENGTH_BYTES + length
        header = self._bytes(_LENGTH_BYTES, length)  # the package maps it, where a bad block is a signal
        for name, code, shape in self._entries(header):
            if code not in _DTYPES:
                raise ModelError(
                    f"{name} in {self.path} has the unknown dtype {code}. Use weights in a floating dtype."
                )
            self.specs[name], self._extents[name] = TensorSpec(shape, _DTYPES[code]), Extent(end, dense_strides(shape))
            end += self.specs[name].nbytes
        if end != size:
            raise self._damaged("it was replaced while it was being opened")

    def _entries(self, header: bytes | bytearray) -> list[tuple[str, str, Shape]]:
        """Each tensor's name, dtype and shape, in the file's order."""
        try:
            with safe_open(self.path, "np", backend="pread") as file:
                parts = {name: file.get_slice(name) for name in file.offset_keys()}
                return [(name, part.get_dtype(), tuple(part.get_shape())) for name, part in parts.items()]
        except SafetensorError as error:
            raise self._damaged(f"it is truncated, or its header is wrong ({str(error)[:150]})") from error
        except (OSError, MemoryError) as error:
            raise ModelError(f"Cannot map {self.path}: {error}. Check `ulimit -v` and the disk it is on.") from error


def widest_first(specs: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
    """The order in which every tensor is aligned, for readers that map the file."""
    return dict(sorted(specs.items(), key=lambda item: -item[1].dtype.itemsize))


def header_of(specs: Mapping[str, TensorSpec], metadata: Mapping[str, str] | None, alignment: int = 8) -> bytes:
    """All that comes before the tensors, which follow in this order."""
    header: dict[str, Any] = {"__metadata__": dict(metadata)} if metadata else {}
    end = 0
    for name, spec in specs.items():
        if spec.dtype not in _CODES:
            raise ModelError(f"Safetensors cannot store {name}, which is {spec.dtype}. Convert it first.")
        header[name] = {"dtype": _CODES[spec.dtype], "shape": spec.shape, "data_offsets": (end, end + spec.nbytes)}
        end += spec.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(_LENGTH_BYTES + len(text)) % alignment)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def stored_bytes(name: str, tensor: torch.Tensor, spec: TensorSpec) -> memoryview:
    if tuple(tensor.shape) != spec.shape:
        raise UsageError(f"{name} was announced with the shape {spec.shape}, but has {tuple(tensor.shape)}.")
    return bytes_of(tensor.detach().to("cpu", spec.dtype).resolve_conj().contiguous())


class SafetensorsWriter:
    """Writes the announced tensors one at a time, in any order.

    Leaving the `with` block syncs the file to disk. After an exception, or with a tensor left out, it is deleted.
    """

    def __init__(
        self, path: Path, specs: Mapping[str, TensorSpec], metadata: Mapping[str, str] | None = None, alignment: int = 8
    ) -> None:
        self.path, ordered = path, widest_first(specs)
        self._head = header_of(ordered, metadata, alignment)
        offsets = accumulate((spec.nbytes for spec in ordered.values()), initial=len(self._head))
        self._waiting = {name: (offset, spec) for (name, spec), offset in zip(ordered.items(), offsets, strict=False)}

    def __enter__(self) -> Self:
        with writing(self.path):
            self._file = self.path.open("wb", buffering=0)
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        complete = False
        try:
            if failure is None:
                if self._waiting:
                    raise UsageError(f"{self.path} was closed before {', '.join(self._waiting)} had been written.")
                self._write_at(0, memoryview(self._head))  # last, so that a killed writer leaves no readable file
                with writing(self.path):
                    os.fsync(self._file.fileno())
                complete = True
        finally:
            self._file.close()
            if not complete:
                self.path.unlink(missing_ok=True)

    def write(self, name: str, tensor: torch.Tensor) -> None:
        """Store a tensor of the announced shape, converted to the announced dtype."""
        if name not in self._waiting:
            raise UsageError(f"{name} was not announced for {self.path}, or is already written.")
        offset, spec = self._waiting[name]
        self._write_at(offset, stored_bytes(name, tensor, spec))
        del self._waiting[name]

    def _write_at(self, offset: int, memory: memoryview) -> None:
        with writing(self.path):
            while len(memory):
                count = os.pwrite(self._file.fileno(), memory[: 1 << 30], offset)
                offset, memory = offset + count, memory[count:]
