"""Has autograd save gathered weights, their views and their autocast copies as references, to be gathered again."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from shardwise.errors import UsageError
from shardwise.torch_internals import (
    TorchDispatchMode,
    allows_saved_tensors_hooks,
    cast_operator,
    saved_tensors_hooks,
    storage_address,
    version_of,
)
from shardwise.train.zero.access.tensors import StandIn
from shardwise.train.zero.all_gather import AllGatherBuffers, UnshardedUnit
from shardwise.train.zero.params import Unit


class _Geometry(NamedTuple):
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> _Geometry:
        return cls(tensor.dtype, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())

    def over(self, memory: torch.Tensor) -> torch.Tensor:
        view = torch.empty(0, dtype=self.dtype, device=memory.device)
        return view.set_(memory.untyped_storage(), self.offset, self.shape, self.strides)


class _Reference(NamedTuple):
    unit: Unit
    updates: int
    view: _Geometry
    cast: dict[str, Any] | None = None
    view_of_cast: _Geometry | None = None


def _storage_address(tensor: torch.Tensor) -> int:
    """0 for a tensor that a `_Geometry` cannot describe."""
    if type(tensor) is not torch.Tensor or tensor.is_nested or tensor.is_conj() or tensor.is_neg():
        return 0
    return storage_address(tensor)


class SavedWeights:
    def __init__(self, cache: AllGatherBuffers, regather: Callable[[Unit], UnshardedUnit]) -> None:
        self._cache, self._regather = cache, regather
        self.updates = 0
        # The weak reference keeps the address from being given to another storage.
        self._casts: dict[int, tuple[StorageWeakRef, _Reference]] = {}
        self._watching_casts = False

    @contextmanager
    def as_references(self, device_type: str) -> Iterator[None]:
        outer = saved_tensors_hooks()
        # Checkpointing saves nothing in its first run, and needs the same tensors, for real, in its second.
        checkpointing = outer is not None and getattr(outer[0], "__module__", "") == "torch.utils.checkpoint"
        if checkpointing or not torch.is_grad_enabled() or not allows_saved_tensors_hooks():
            yield
            return
        watch = torch.is_autocast_enabled(device_type) and not self._watching_casts
        installed = outer is not None and getattr(getattr(outer[0], "__self__", None), "saved", None) is self
        with nullcontext() if installed else _Hooks(self, outer), self._casts_noted() if watch else nullcontext():
            yield

    def reference_to(self, tensor: torch.Tensor) -> _Reference | None:
        address = _storage_address(tensor)
        if (gathered := self._cache.holding(address)) is not None:
            return _Reference(gathered.unit, self.updates, _Geometry.of(tensor))
        if address in self._casts and version_of(tensor) == 0:
            return self._casts[address][1]._replace(view_of_cast=_Geometry.of(tensor))
        return None

    def note_cast(self, source: torch.Tensor, copy: torch.Tensor, options: dict[str, Any]) -> None:
        reference = self.reference_to(source)
        if reference is not None and reference.cast is None:
            storage = StorageWeakRef(copy.untyped_storage())
            self._casts[storage.cdata] = storage, reference._replace(cast=options)

    def resolve(self, reference: _Reference) -> torch.Tensor:
        if reference.updates != self.updates:
            raise UsageError(
                f"The weights of {reference.unit.name or 'the model'} were updated between this forward pass and its "
                "backward pass. Call backward before step."
            )
        tensor = reference.view.over(self._regather(reference.unit).memory)
        if reference.cast is None or reference.view_of_cast is None:
            return tensor
        return reference.view_of_cast.over(cast_operator()(tensor, **reference.cast))

    @contextmanager
    def _casts_noted(self) -> Iterator[None]:
        self._watching_casts = True
        try:
            with _CastWatch(self):
                yield
        finally:
            self._watching_casts = False
            self._casts.clear()


class _Hooks(torch.autograd.graph.saved_tensors_hooks):
    """Everything but weights goes on to the hooks that were there before, such as `save_on_cpu`."""

    def __init__(self, saved: SavedWeights, outer: Any) -> None:
        super().__init__(self._pack, self._unpack)
        self.saved = saved
        self._outer_pack: Callable[..., Any] = outer[0] if outer else keep_with_version
        self._outer_unpack: Callable[..., Any] = outer[1] if outer else check_unchanged

    def _pack(self, tensor: torch.Tensor) -> Any:
        if isinstance(tensor, StandIn):  # a custom Function saves what it was given
            return tensor
        return self.saved.reference_to(tensor) or [self._outer_pack(tensor)]

    def _unpack(self, packed: Any) -> torch.Tensor:
        if isinstance(packed, list):
            return self._outer_unpack(packed[0])
        return packed.detach() if isinstance(packed, StandIn) else self.saved.resolve(packed)


def keep_with_version(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    return tensor.detach(), version_of(tensor)


def check_unchanged(kept: tuple[torch.Tensor, int]) -> torch.Tensor:
    """Autograd leaves this check to the hooks, once there are any."""
    tensor, version = kept
    if version_of(tensor) != version:
        raise UsageError(
            f"A tensor of shape {tuple(tensor.shape)} that the backward pass needs was modified by an inplace "
            "operation. Use the out-of-place form; torch.autograd.set_detect_anomaly(True) shows where it is needed."
        )
    return tensor


class _CastWatch(TorchDispatchMode):
    """Autocast copies a weight below the Python layer, where only a dispatch mode sees it."""

    supports_higher_order_operators = True

    def __init__(self, saved: SavedWeights) -> None:
        super().__init__()
        self._saved = saved

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is cast_operator():
            self._saved.note_cast(args[0], result, kwargs or {})
        return result
