"""What a source gives and a writer takes: a model's logical tensors, one at a time, with what describes them."""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from shardwise.checkpoint.contents import SavedAdapter
from shardwise.errors import ConfigError
from shardwise.export.origin import Origin
from shardwise.models import Companions
from shardwise.models.source import BaseRounding
from shardwise.storage import TensorSpec

Fetch = Callable[[str], Tensor]  # a whole tensor by its name
Step = Callable[[Fetch], dict[str, Tensor]]  # from some logical tensors to some of a Hugging Face file, by key
BeginStage = Callable[[str, int], Callable[[int], None]]  # takes a title and the bytes to do, and counts them off


class LazyTensor(NamedTuple):
    spec: Any  # a `TensorSpec`; for a quantized tensor a `PackedSpec`, or MoQ's `Runs`
    make: Callable[[], Any]  # gives a tensor, a `Packed`, or the parts of the runs

    @staticmethod
    def of(tensor: Tensor) -> LazyTensor:
        return LazyTensor(TensorSpec.of(tensor), tensor.cpu)


@dataclass
class ExportedModel:
    """Making a tensor may be collective, so a writer keeps to the order of `steps`, `adapters`, or else `tensors`."""

    tensors: dict[str, LazyTensor]  # by logical name
    module: Any = None  # the architecture, which may be on meta. A checkpoint has none
    write_configs: Callable[[Path], None] = lambda folder: None
    steps: Sequence[Step] = ()
    extra_state: Mapping[str, Tensor] = field(default_factory=dict)  # by key in the `state_dict()`
    adapters: Mapping[str, SavedAdapter] = field(default_factory=dict)  # if any, they stand for the model
    base_rounding: BaseRounding | None = None  # of the base that QLoRA trained them on
    companions: Companions | None = None
    origin: Origin = field(default_factory=Origin)
    gathering: AbstractContextManager[Any] = field(default_factory=nullcontext)  # every rank enters it


class FetchQueue:
    """Collective fetches in a known order. Leaving the block makes those that are left, so that no rank waits."""

    def __init__(self, fetch: Fetch) -> None:
        self._pending, self._fetch = deque[str](), fetch

    def add(self, name: str) -> Callable[[], Tensor]:
        self._pending.append(name)
        return partial(self._take, name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        while self._pending and (kind is None or issubclass(kind, Exception)):
            self._take(self._pending[0])

    def _take(self, name: str) -> Tensor:
        try:
            self._pending.popleft()
            return self._fetch(name)
        except BaseException:
            self._pending.clear()  # the collective itself is broken, so nobody is waiting
            raise


def check_dtype(dtype: torch.dtype | None) -> None:
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ConfigError(f"An export needs a floating dtype such as torch.bfloat16, not {dtype!r}.")


def main_dtype(tensors: Iterable[Tensor | TensorSpec]) -> torch.dtype:
    """The one that the config names."""
    counts: Counter[torch.dtype] = Counter()
    for each in tensors:
        if each.dtype.is_floating_point:
            counts[each.dtype] += math.prod(each.shape)
    return max(counts, key=counts.__getitem__, default=torch.float32)
