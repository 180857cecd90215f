"""The safetensors format: a length, a JSON header, then the tensors back to back.

The `safetensors` package maps a file to read it and wants every tensor at once to write it. Both cost memory that a
rank does not have, so the format is handled here; the tests hold it against that package.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch

from shardwise.errors import ModelError, UsageError
from shardwise.storage.tensorfile import Extent, TensorFile, TensorSpec, bytes_of, dense_strides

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

    metadata: dict[str, str]

    def _index(self, size: int) -> None:
        length = int.from_bytes(self._bytes(0, _LENGTH_BYTES), "little")
        if length > _MAX_HEADER_BYTES:
            raise self._damaged("it does not start with a safetensors header")
        try:
            header = json.loads(self._bytes(_LENGTH_BYTES, length))
        except (ValueError, RecursionError) as error:
            raise self._damaged("its header is not JSON") from error
        if not isinstance(header, dict):
            raise self._damaged("its header is not a JSON object")
        self.metadata = header.pop("__metadata__", None) or {}
        base = end = _LENGTH_BYTES + length
        for start, stop, name in sorted(self._entry(name, entry, base) for name, entry in header.items()):
            if start != end:
                raise self._damaged(f"{name} does not start where the tensor before it ends")
            end = stop
        if size < end:
            raise self._damaged(f"it is truncated, with {size} of {end} bytes")
        if size > end:
            raise self._damaged(f"it has {size - end} bytes after its last tensor")

    def _entry(self, name: str, entry: Any, base: int) -> tuple[int, int, str]:
        try:
            code, shape, (start, stop) = str(entry["dtype"]), tuple(entry["shape"]), entry["data_offsets"]
        except (KeyError, TypeError, ValueError) as error:
            raise self._damaged(f"the header's entry for {name} is incomplete") from error
        if code not in _DTYPES:
            raise ModelError(f"{name} in {self.path} has the unknown dtype {code}. Use weights in a floating dtype.")
        spec = TensorSpec(shape, _DTYPES[code])
        if not all(type(n) is int and n >= 0 for n in (*shape, start, stop)) or stop - start != spec.nbytes:
            raise self._damaged(f"the shape of {name} does not fit its bytes")
        self.specs[name], self._extents[name] = spec, Extent(base + start, dense_strides(shape))
        return base + start, base + stop, name


class SafetensorsWriter:
    """Writes the announced tensors one at a time, in any order.

    Leaving the `with` block syncs the file to disk. After an exception, or with a tensor left out, it is deleted.
    """

    def __init__(
        self, path: Path, specs: Mapping[str, TensorSpec], metadata: Mapping[str, str] | None = None, alignment: int = 8
    ) -> None:
        self.path = path
        header: dict[str, Any] = {"__metadata__": dict(metadata)} if metadata else {}
        end = 0
        # Widest elements first, so that every tensor is aligned for readers that map the file.
        for name, spec in sorted(specs.items(), key=lambda item: -item[1].dtype.itemsize):
            if spec.dtype not in _CODES:
                raise ModelError(f"Safetensors cannot store {name}, which is {spec.dtype}. Convert it first.")
            header[name] = {"dtype": _CODES[spec.dtype], "shape": spec.shape, "data_offsets": (end, end + spec.nbytes)}
            end += spec.nbytes
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-(_LENGTH_BYTES + len(text)) % alignment)
        self._head = len(text).to_bytes(_LENGTH_BYTES, "little") + text
        self._waiting = {name: (len(self._head) + header[name]["data_offsets"][0], specs[name]) for name in specs}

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
        if tuple(tensor.shape) != spec.shape:
            raise UsageError(f"{name} was announced with the shape {spec.shape}, but has {tuple(tensor.shape)}.")
        self._write_at(offset, bytes_of(tensor.detach().to("cpu", spec.dtype).resolve_conj().contiguous()))
        del self._waiting[name]

    def _write_at(self, offset: int, memory: memoryview) -> None:
        with writing(self.path):
            while len(memory):
                count = os.pwrite(self._file.fileno(), memory[: 1 << 30], offset)
                offset, memory = offset + count, memory[count:]


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the system's refusal into an error with the path and the cause."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise ModelError(f"Cannot write {path}: {cause}. Free some space or choose another folder.") from error
