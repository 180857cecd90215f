"""What would be in a meta tensor, had it been real, and running those steps on real memory, one tensor at a time.

A `StorageHistory` belongs to a storage and not to a tensor, so views, `.data`, ties and `nn.Parameter(...)` need no
care of their own. It lists the `Step`s that wrote to the storage. It holds no meta tensor, and ends with its last user.
"""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch

from shardwise.layout import Shape
from shardwise.torch_internals import autocast_off, dispatch_modes_off, torch_function_off, tree_leaves, tree_map

_HISTORIES: WeakKeyDictionary[torch.UntypedStorage, StorageHistory] = WeakKeyDictionary()
aten = torch.ops.aten
_UNINITIALIZED = {
    *(aten.empty, aten.empty_like, aten.empty_permuted, aten.empty_strided, aten.new_empty, aten.new_empty_strided)
}


@dataclass(eq=False, slots=True)
class StorageHistory:
    nbytes: int = 0
    steps: list[Step] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class MetaView:
    """A meta tensor at one moment: its place in its storage, and how many steps had written there."""

    history: StorageHistory
    version: int
    dtype: torch.dtype
    shape: Shape
    strides: Shape
    offset: int
    conjugate: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> MetaView:
        storage = tensor.untyped_storage()
        history = _HISTORIES.setdefault(storage, StorageHistory())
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
    reads: list[MetaView]  # the arguments whose values matter
    results: dict[int, MetaView]  # new storages, by their position among the outputs
    replaces: set[StorageHistory]  # storages whose earlier content this step makes irrelevant
    default_dtype: torch.dtype
    draws: bool = False  # takes random numbers that the seed is to decide
    generator_state: torch.Tensor | None = None  # of the caller's own generator, which then decides instead
    order: int = field(default_factory=itertools.count().__next__)


def is_dense_meta(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_meta and value.layout == torch.strided


def is_recorded(value: Any) -> bool:
    history = _HISTORIES.get(value.untyped_storage()) if is_dense_meta(value) else None
    return history is not None and bool(history.steps)


def steps_behind(*views: MetaView) -> list[Step] | None:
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


@contextmanager
def unobserved() -> Iterator[None]:
    """Plain PyTorch, whatever `OnDevice`, default device or autocast the caller is under."""
    with torch_function_off(), dispatch_modes_off(), torch.no_grad(), autocast_off():
        yield


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def allocates_only(step: Step) -> bool:
    return getattr(step.function, "overloadpacket", None) in _UNINITIALIZED


def seeds_for(plans: Mapping[str, Sequence[Step]], seed: int) -> dict[Step, int]:
    """A seed for each random step, from the first name that needs it: copies of a tensor stay equal to it."""
    seeds: dict[Step, int] = {}
    for name, steps in plans.items():
        for index, step in enumerate([step for step in steps if step.draws and step not in seeds]):
            seeds[step] = int.from_bytes(hashlib.sha256(f"{seed}:{index}:{name}".encode()).digest()[:8], "little")
    return seeds


def replay(view: MetaView, steps: Sequence[Step], seeds: Mapping[Step, int], blank: float = 0.0) -> torch.Tensor:
    """The view's values, on the CPU. Floating memory that `empty` would leave to chance holds `blank`."""
    memory = _Memory()
    last_use = {used.history: step for step in steps for used in _views(step)}
    with unobserved(), _reproducible():
        for step in steps:
            _run(step, memory, seeds.get(step, 0), blank)
            for used in _views(step):
                if last_use[used.history] is step and used.history is not view.history:
                    memory.storages.pop(used.history, None)
        return memory.tensor(view)


def advance(generator: torch.Generator, step: Step) -> None:
    """Take from the caller's generator what the step would have taken, had it been real."""
    with unobserved():
        generator.set_state(_run(step, _Memory(), 0, 0.0).get_state())


@contextmanager
def _reproducible() -> Iterator[None]:
    # Sums and factorizations round differently on more threads, and the thread count follows the rank count.
    threads, state = torch.get_num_threads(), torch.default_generator.get_state()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        torch.default_generator.set_state(state)


class _Memory:
    """Real storages that stand in for meta ones."""

    def __init__(self) -> None:
        self.storages: dict[StorageHistory, torch.UntypedStorage] = {}

    def tensor(self, view: MetaView) -> torch.Tensor:
        if view.history not in self.storages:
            self.storages[view.history] = torch.UntypedStorage(view.history.nbytes, device="cpu")
        tensor = torch.empty(0, dtype=view.dtype, device="cpu")
        tensor.set_(self.storages[view.history], view.offset, view.shape, view.strides)
        return tensor.conj() if view.conjugate else tensor

    def store(self, view: MetaView, value: torch.Tensor) -> None:
        storage = value.untyped_storage()
        found = value.dtype, value.stride(), value.storage_offset(), storage.nbytes()
        if found == (view.dtype, view.strides, view.offset, view.history.nbytes):
            self.storages[view.history] = storage
        else:
            self.tensor(view).copy_(value)


def _views(step: Step) -> list[MetaView]:
    return [
        *(leaf for leaf in tree_leaves((step.args, step.kwargs)) if isinstance(leaf, MetaView)),
        *step.results.values(),
    ]


def _run(step: Step, memory: _Memory, seed: int, blank: float) -> torch.Generator:
    """Returns the generator that the step drew from."""
    generator = torch.default_generator  # many random operators take no other
    if step.generator_state is not None:
        generator = torch.Generator("cpu").set_state(step.generator_state)
    elif step.draws:
        generator.manual_seed(seed)

    def real(value: Any) -> Any:
        if isinstance(value, MetaView):
            return memory.tensor(value)
        if isinstance(value, torch.device):
            return torch.device("cpu")
        return generator if isinstance(value, torch.Generator) else value

    args, kwargs = tree_map(real, (step.args, step.kwargs))
    with default_dtype(step.default_dtype):
        outputs = tree_leaves(step.function(*args, **kwargs))
    for position, view in step.results.items():
        if allocates_only(step):
            outputs[position].fill_(blank if view.dtype.is_floating_point else 0)
        memory.store(view, outputs[position])
    return generator
