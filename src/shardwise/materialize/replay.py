"""Running recorded steps on real memory, for one tensor at a time."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from shardwise.materialize.history import History, Step, View
from shardwise.torch_internals import autocast_off, dispatch_modes_off, torch_function_off, tree_leaves, tree_map

aten = torch.ops.aten
_UNINITIALIZED = {
    aten.empty,
    aten.empty_like,
    aten.empty_permuted,
    aten.empty_strided,
    aten.new_empty,
    aten.new_empty_strided,
}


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


def replay(view: View, steps: Sequence[Step], seeds: Mapping[Step, int], blank: float = 0.0) -> torch.Tensor:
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
        self.storages: dict[History, torch.UntypedStorage] = {}

    def tensor(self, view: View) -> torch.Tensor:
        if view.history not in self.storages:
            self.storages[view.history] = torch.UntypedStorage(view.history.nbytes, device="cpu")
        tensor = torch.empty(0, dtype=view.dtype, device="cpu")
        tensor.set_(self.storages[view.history], view.offset, view.shape, view.strides)
        return tensor.conj() if view.conjugate else tensor

    def store(self, view: View, value: torch.Tensor) -> None:
        storage = value.untyped_storage()
        found = value.dtype, value.stride(), value.storage_offset(), storage.nbytes()
        if found == (view.dtype, view.strides, view.offset, view.history.nbytes):
            self.storages[view.history] = storage
        else:
            self.tensor(view).copy_(value)


def _views(step: Step) -> list[View]:
    return [*(leaf for leaf in tree_leaves((step.args, step.kwargs)) if isinstance(leaf, View)), *step.results.values()]


def _run(step: Step, memory: _Memory, seed: int, blank: float) -> torch.Generator:
    """Returns the generator that the step drew from."""
    generator = torch.default_generator  # many random operators take no other
    if step.generator_state is not None:
        generator = torch.Generator("cpu").set_state(step.generator_state)
    elif step.draws:
        generator.manual_seed(seed)

    def real(value: Any) -> Any:
        if isinstance(value, View):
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
