"""Reads a quantized folder. docs/formats/quantized.md specifies it."""

from __future__ import annotations

import mmap
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import xxhash

from shardwise.errors import ConfigError, ModelError
from shardwise.formats import Format, Packed, dequantize, stored_shape
from shardwise.layout import Box
from shardwise.quant.moq.runs import Runs
from shardwise.storage import SafetensorsReader, Tensors, TensorSpec, read_json

MANIFEST, WEIGHTS = "quantized_config.json", "quantized.safetensors"
KIND, VERSION = "shardwise-quantized", 2
_AGAIN = "Copy the folder again, or quantize or export the model again."
_FORMAT_KEYS = ("bits", "group_size", "symmetric")
_Parsed = TypeVar("_Parsed")


class PackedSpec(NamedTuple):
    """A quantized matrix."""

    format: Format
    shape: tuple[int, int]  # [outputs, inputs]
    transposed: bool  # the model's own tensor is [inputs, outputs]
    experts: int = 0  # whose matrices lie one under the other

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """Of the model's own tensor."""
        return stored_shape(self.shape, self.transposed, self.experts)

    @property
    def version(self) -> int:
        """The first of the folder's format that has such a matrix."""
        return 2 if self.experts else 1

    def specs(self, name: str) -> dict[str, TensorSpec]:
        parts = Packed.empty(self.format, *self.shape, device="meta").tensors()
        return {f"{name}.{part}": TensorSpec(tuple(each.shape), each.dtype) for part, each in parts.items()}

    def to_json(self) -> dict[str, Any]:
        settings = {key: getattr(self.format, key) for key in _FORMAT_KEYS}
        stacking = {"experts": self.experts} if self.experts else {}
        return settings | {"shape": list(self.shape), "transposed": self.transposed} | stacking

    @staticmethod
    def from_json(content: Any) -> PackedSpec:
        settings = dict(content)
        (outputs, inputs), transposed = settings.pop("shape"), settings.pop("transposed")
        if type(transposed) is not bool or not all(
            type(size) is int and 0 < size < 2**31 for size in (outputs, inputs)
        ):
            raise ValueError(f"the shape is {[outputs, inputs]} and transposed is {transposed!r}")
        if type(experts := settings.pop("experts", 0)) is not int or experts < 0 or outputs % max(1, experts):
            raise ValueError(f"{outputs} rows are not those of {experts!r} experts")
        if settings.keys() != set(_FORMAT_KEYS):
            raise ValueError(f"the format has the keys {sorted(settings)}")
        return PackedSpec(Format(**settings), (outputs, inputs), transposed, experts)


def checksum(descriptor: int) -> str:
    digest, offset = xxhash.xxh3_64(), 0
    while chunk := os.pread(descriptor, 1 << 20, offset):
        digest.update(chunk)
        offset += len(chunk)
    return digest.hexdigest()


class _MappedFile(SafetensorsReader):
    _map: mmap.mmap | None = None

    def checksum(self) -> str:
        return checksum(self._file.fileno())

    def view(self, name: str) -> torch.Tensor:
        """It keeps the map alive."""
        if self._map is None:
            self._map = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY)
        spec = self.specs[name]
        count, offset = spec.nbytes // spec.dtype.itemsize, self.extent(name).offset
        if offset % spec.dtype.itemsize:
            return self.read(name)
        return torch.frombuffer(self._map, dtype=spec.dtype, count=count, offset=offset).view(spec.shape)

    def close(self) -> None:
        if self._map is not None:
            self._map.madvise(mmap.MADV_DONTNEED)  # pages that were only copied from need not stay resident
        self._map = None
        super().close()


class QuantizedFolder(Tensors):
    """A quantized matrix reads as its dequantized values, or is mapped as it is. Opening reads no values."""

    is_quantized = True

    def __init__(self, folder: Path) -> None:
        self.path, self._manifest = folder / WEIGHTS, folder / MANIFEST
        self.entries, self._runs, self._checksum = _read_manifest(self._manifest)
        self._file = _MappedFile(self.path)
        self.specs = dict(self._file.specs)
        described: list[tuple[str, PackedSpec | Runs]] = [*self.entries.items(), *self._runs.items()]
        for name, entry in described:
            if name in self.specs or any(self.specs.pop(key, None) != spec for key, spec in entry.specs(name).items()):
                self.close()
                raise ModelError(f"{self.path} does not hold {name} as {MANIFEST} describes it. {_AGAIN}")
            shape = entry.groups.shape if isinstance(entry, Runs) else entry.stored_shape
            self.specs[name] = TensorSpec(shape, torch.float32)
        self.as_in_model = self.specs.keys()

    def verified(self) -> QuantizedFolder:
        """Reads the whole file once. A wrong byte among the codes would otherwise be just another weight."""
        if self._file.checksum() != self._checksum:
            self.close()
            raise ModelError(f"{self.path} is damaged, or is not the file that {MANIFEST} was written for. {_AGAIN}")
        return self

    def packed(self, name: str) -> tuple[Packed, bool] | None:
        if (entry := self.entries.get(name)) is None:
            return None
        return Packed(entry.format, entry.shape[1], *map(self._file.view, entry.specs(name))), entry.transposed

    def read_into(self, name: str, box: Box, out: torch.Tensor) -> None:
        if (runs := self._runs.get(name)) is not None:
            runs.read_into(list(map(self._file.view, runs.specs(name))), box, out)
            return
        if (found := self.packed(name)) is None:
            self._file.read_into(name, box, out)
            return
        packed, transposed = found
        rows, columns = box.slices[-2:][:: -1 if transposed else 1]
        height = packed.out_features // max(1, experts := self.entries[name].experts)
        for expert, part in enumerate(out, box.start[0]) if experts else [(0, out)]:
            block = packed.rows(expert * height + rows.start, expert * height + rows.stop)
            (part.T if transposed else part).copy_(dequantize(block)[:, columns])

    def close(self) -> None:
        self._file.close()


def _read_manifest(path: Path) -> tuple[dict[str, PackedSpec], dict[str, Runs], str]:
    if not path.is_file():
        raise ModelError(f"{path.parent} has {WEIGHTS} but no {MANIFEST}, so it is incomplete. {_AGAIN}")
    content = read_json(path)
    version, matrices, digest = (content.get(key) for key in ("version", "matrices", "xxh3_64"))
    if content.get("format") != KIND or type(version) is not int or version < 1:
        raise ModelError(f'{path} lacks "format": "{KIND}" or a "version". {_AGAIN}')
    if version > VERSION:
        raise ModelError(
            f"{path.parent} has format version {version}, and this shardwise reads up to {VERSION}. Upgrade shardwise."
        )
    if not isinstance(matrices, dict) or not isinstance(digest, str):
        raise ModelError(f'{path} is damaged: it lacks "matrices" or "xxh3_64". {_AGAIN}')
    if not isinstance(runs := content.get("runs", {}), dict):
        raise ModelError(f'{path} is damaged: its "runs" are no object. {_AGAIN}')
    return _entries(path, matrices, PackedSpec.from_json), _entries(path, runs, Runs.from_json), digest


def _entries(path: Path, contents: dict[str, Any], parse: Callable[[Any], _Parsed]) -> dict[str, _Parsed]:
    entries = {}
    for name, entry in contents.items():
        try:
            entries[name] = parse(entry)
        except (AttributeError, ConfigError, KeyError, TypeError, ValueError) as error:
            raise ModelError(f"{path} is damaged in the entry of {name} ({error}). {_AGAIN}") from None
    return entries
