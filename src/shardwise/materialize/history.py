"""What would be in a meta tensor, had it been real.

A `History` belongs to a storage and not to a tensor, so views, `.data`, ties and `nn.Parameter(...)` need no care of
their own. It lists the `Step`s that wrote to the storage. It holds no meta tensor, and ends with its last user.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch

from shardwise.layout import Shape

_HISTORIES: WeakKeyDictionary[torch.UntypedStorage, History] = WeakKeyDictionary()


@dataclass(eq=False, slots=True)
class History:
    nbytes: int = 0
    steps: list[Step] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class View:
    """A meta tensor at one moment: its place in its storage, and how many steps had written there."""

    history: History
    version: int
    dtype: torch.dtype
    shape: Shape
    strides: Shape
    offset: int
    conjugate: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> View:
        storage = tensor.untyped_storage()
        history = _HISTORIES.setdefault(storage, History())
        history.nbytes = max(history.nbytes, storage.nbytes())
        place = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        return cls(history, len(history.steps), tensor.dtype, *place, tensor.is_conj())

    @property
    def covers_storage(self) -> bool:
        repeats = any(stride == 0 and size > 1 for size, stride in zip(self.shape, self.strides, strict=True))
        return not repeats and math.prod(self.shape) * self.dtype.itemsize == self.history.nbytes


@dataclass(eq=False, slots=True)
class Step:
    """One call. Its arguments have `View`s in place of meta tensors, and copies of real ones."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    reads: list[View]  # the arguments whose values matter
    results: dict[int, View]  # new storages, by their position among the outputs
    replaces: set[History]  # storages whose earlier content this step makes irrelevant
    default_dtype: torch.dtype
    draws: bool = False  # takes random numbers that the seed is to decide
    generator_state: torch.Tensor | None = None  # of the caller's own generator, which then decides instead
    order: int = field(default_factory=itertools.count().__next__)


def is_dense_meta(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_meta and value.layout == torch.strided


def is_recorded(value: Any) -> bool:
    history = _HISTORIES.get(value.untyped_storage()) if is_dense_meta(value) else None
    return history is not None and bool(history.steps)


def steps_behind(*views: View) -> list[Step] | None:
    """The steps that give the views their values, in order. None if some values were never recorded."""
    needed: set[Step] = set()
    pending = list(views)
    while pending:
        view = pending.pop()
        if 0 in view.shape:
            continue
        for step in reversed(view.history.steps[: view.version]):
            if step not in needed:
                needed.add(step)
                pending += step.reads
            if view.history in step.replaces:
                break
        else:
            return None
    return sorted(needed, key=lambda step: step.order)
