"""Runs a function so that the backward pass computes its activations again, all of them or all but the costly ones."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from shardwise.nn.documents import attention_operators
from shardwise.parallel.agreement import generators_for
from shardwise.parallel.experts.grouped import PRODUCT
from shardwise.torch_internals import (
    TorchDispatchMode,
    costly_operators,
    schema_of,
    storage_address,
    tensors_in,
    tree_map_only,
)
from shardwise.train.passes.host_activations import HostActivations, OnHost

Context = Callable[[], AbstractContextManager[Any]]


@functools.cache
def kept_operators() -> frozenset[Any]:
    """Those whose results `selective` keeps."""
    return costly_operators().union(attention_operators(), [PRODUCT])


def recomputed(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    selective: bool,
    again: Context = nullcontext,
    host: HostActivations | None = None,
) -> Any:
    """`again` is entered for each recomputation. With a `host`, the results that are kept go there."""
    kept: list[_Kept | None] = []

    @contextmanager
    def recomputing() -> Iterator[None]:
        with again(), _Replaying(kept) if selective else nullcontext():
            yield

    def run(_: Any, *args: Any) -> Any:
        return function(*args, **kwargs)

    # Torch keeps the random state of those devices on which it finds a positional argument.
    devices = [each.new_empty(0) for each in tensors_in(kwargs)[:1]]
    contexts = _Keeping(kept, host) if selective else nullcontext(), _Reentered(recomputing)
    return checkpoint(run, devices, *args, use_reentrant=False, context_fn=lambda: contexts)


class _Reentered:
    """Torch enters one object for every backward pass through a graph."""

    def __init__(self, make: Context) -> None:
        self._make, self._entered = make, list[Any]()

    def __enter__(self) -> None:
        (context := self._make()).__enter__()
        self._entered.append(context)

    def __exit__(self, *exception: Any) -> None:
        self._entered.pop().__exit__(*exception)


@dataclass
class _Kept:
    result: Any
    addresses: set[int]
    random_state: tuple[torch.Generator, Tensor] | None  # after an operator that draws, as attention with dropout does


class _Keeping(TorchDispatchMode):
    """Unlike torch's own selective checkpointing, it lets the model edit a result in place: that is then not kept."""

    def __init__(self, kept: list[_Kept | None], host: HostActivations | None) -> None:
        super().__init__()
        self._kept, self._keep = kept, Tensor.detach if host is None else host.put

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if schema_of(func).is_mutable:
            written = {storage_address(each) for each in tensors_in((args[:1], (kwargs or {}).get("out")))}
            self._kept[:] = [each if each and written.isdisjoint(each.addresses) else None for each in self._kept]
        result = func(*args, **(kwargs or {}))
        if func in kept_operators():
            generator = generators_for(args[0].device)[-1]
            state = (generator, generator.get_state()) if torch.Tag.nondeterministic_seeded in func.tags else None
            addresses = set(map(storage_address, tensors_in(result)))
            self._kept.append(_Kept(tree_map_only(Tensor, self._keep, result), addresses, state))
        return result


class _Replaying(TorchDispatchMode):
    """It gives each result away, so that a further backward pass computes all again."""

    def __init__(self, kept: list[_Kept | None]) -> None:
        super().__init__()
        self._results, kept[:] = iter(list(kept)), []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in kept_operators() or (kept := next(self._results, None)) is None:
            return func(*args, **(kwargs or {}))
        if kept.random_state is not None:
            kept.random_state[0].set_state(kept.random_state[1])
        return tree_map_only(OnHost, OnHost.fetch, kept.result)
