"""A model's stored tensors under their names, whatever files they lie in."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch

from shardwise.formats import Packed
from shardwise.layout import Box, Shape
from shardwise.storage.jsonfile import read_json


class TensorSpec(NamedTuple):
    """All there is to know about a tensor but its values."""

    shape: Shape
    dtype: torch.dtype

    @staticmethod
    def of(tensor: torch.Tensor) -> TensorSpec:
        return TensorSpec(tuple(tensor.shape), tensor.dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Tensors(ABC):
    path: Path  # what messages call them
    specs: dict[str, TensorSpec]
    as_in_model: Collection[str] = ()  # those known to have the model's own names and layout, and to need no conversion
    transforms: list[Any] | None = None  # if all are: what it took of transformers' conversion mapping to make them so
    untied: Sequence[tuple[torch.Tensor, torch.nn.Parameter]] = ()  # and the model's ties that had to be parted
    unused: Sequence[str] = ()  # and the keys in the files beneath that the model's class has no use for
    is_quantized = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:  # noqa: B027
        """Releases any files that are kept open."""

    def read(self, name: str) -> torch.Tensor:
        """A whole tensor, on the CPU."""
        shape, dtype = self.specs[name]
        out = torch.empty(shape, dtype=dtype, device="cpu")
        self.read_into(name, Box.whole(shape), out)
        return out

    @abstractmethod
    def read_into(self, name: str, box: Box, out: torch.Tensor) -> None:
        """`out[...] = tensor[box.slices]`, for an `out` of any dtype, device and strides."""

    def packed(self, name: str) -> tuple[Packed, bool] | None:
        """A tensor that is stored quantized, as it is stored, and whether that is its transpose."""
        return None

    def has_extra_state(self, key: str) -> bool:
        return key in self.specs

    def extra_state(self, key: str) -> Any:
        """What a module's `get_extra_state` gave, by its key in the `state_dict()`."""
        return self.read(key)

    def companion(self, name: str) -> dict[str, Any] | None:
        """The content of a JSON file that comes with the tensors, such as "config.json"."""
        path = self.path.parent / name
        return read_json(path) if path.is_file() else None
