"""A tensor whose values are in a store. It passes for a plain one on the device: each operator fetches what it needs.

That serves all code that seldom runs. The paths that run in every step swap in many tensors at once, in the background.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from shardwise.comm.buffers import Spec, sizes_of
from shardwise.errors import UsageError
from shardwise.torch_internals import (
    forbid_data_ptr,
    is_composite,
    make_wrapper,
    no_torch_function,
    schema_of,
    tree_leaves,
    tree_map_only,
)
from shardwise.train.offload.stores import Store, StoreRegion
from shardwise.train.offload.swap import Access, Stored, Swap, fetched

_aten: Any = torch.ops.aten
_OVERWRITE = (_aten.copy_, _aten.zero_, _aten.fill_)
_NEED_NO_VALUES = (
    *(_aten.empty_like, _aten.zeros_like, _aten.ones_like, _aten.full_like),
    *(_aten.new_empty, _aten.new_zeros, _aten.new_ones, _aten.new_full, _aten.new_empty_strided),
)
_NOT_PLAIN_VIEWS = (_aten._conj, _aten._neg_view)


class Offloaded(Stored):
    """It calls itself not contiguous, which keeps it from native code and makes `contiguous()` fetch a plain copy."""

    __torch_function__ = no_torch_function

    def __new__(cls, region: StoreRegion, outline: torch.Tensor) -> Offloaded:
        geometry = outline.shape, outline.stride(), outline.storage_offset()
        with torch.inference_mode(False):
            tensor = make_wrapper(cls, *geometry, dtype=outline.dtype, device=region.store.swapper.device)
        forbid_data_ptr(tensor)
        tensor.region, tensor.outline = region, outline
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, kind = kwargs or {}, func.overloadpacket
        if is_composite(func):
            return func.decompose(*args, **kwargs)  # only inference mode lets these through
        if torch.Tag.inplace_view in func.tags:
            raise UsageError(f"An offloaded tensor cannot change its shape or storage, as {kind} would. Clone it.")
        if func.is_view and kind not in _NOT_PLAIN_VIEWS:
            views = func(args[0].outline, *args[1:], **kwargs)
            return tree_map_only(torch.Tensor, lambda view: Offloaded(args[0].region, view), views)
        if kind in _NEED_NO_VALUES:
            return func(args[0].outline, *args[1:], **{**kwargs, "device": kwargs.get("device") or args[0].device})
        if kind is _aten._to_copy and kwargs.get("device") == torch.device("cpu"):  # with no detour over the device
            return func(fetched(args[0], on_host=True), **kwargs)
        if kind is _aten.copy_ and args[0] is args[1]:
            return args[0]
        return _compute(func, args, kwargs)

    def is_contiguous(self, *args: Any, **kwargs: Any) -> bool:
        return False

    def contiguous(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        if self.requires_grad:
            return self.clone(memory_format=torch.contiguous_format)
        return fetched(self).contiguous()

    @property  # type: ignore[override]
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        self.detach().copy_(values.detach())

    def data_ptr(self) -> int:
        raise UsageError("An offloaded tensor has no address. Clone it, or train this optimizer without offload.")

    def numpy(self, *, force: bool = False) -> Any:
        return self.clone().numpy(force=force)

    def tolist(self) -> Any:
        return self.clone().tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Offloaded(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return memo.setdefault(id(self), self.detach().clone())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)


def _compute(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    arguments = schema_of(func).arguments
    given = {**{argument.name: value for argument, value in zip(arguments, args, strict=False)}, **kwargs}
    targets = [given.get(each.name) for each in arguments if each.alias_info is not None and each.alias_info.is_write]
    written = set(map(id, tree_leaves(targets)))
    overwritten = args[0] if func.overloadpacket in _OVERWRITE else None
    stored = list({id(leaf): leaf for leaf in tree_leaves(given) if isinstance(leaf, Offloaded)}.values())
    accesses = [Access(tensor, tensor is not overwritten, id(tensor) in written) for tensor in stored]
    swap = Swap(stored[0].region.store.swapper, accesses, background=False)
    plain = dict(zip(map(id, stored), swap.wait(), strict=True))
    args, kwargs = tree_map_only(Offloaded, lambda tensor: plain[id(tensor)], (args, kwargs))
    result = func(*args, **kwargs)
    swap.swap_out()
    originals = {id(plain[id(tensor)]): tensor for tensor in stored}
    return tree_map_only(torch.Tensor, lambda tensor: originals.get(id(tensor), tensor), result)


def zeros_in(store: Store, specs: Sequence[Spec]) -> list[torch.Tensor]:
    sizes = sizes_of(specs)
    regions = iter(store.zeros([size for size in sizes if size]))
    with torch.inference_mode(False):
        return [
            Offloaded(next(regions), torch.empty(tuple(shape), dtype=dtype, device="meta"))
            if size
            else torch.empty(tuple(shape), dtype=dtype, device=store.swapper.device)
            for (shape, dtype), size in zip(specs, sizes, strict=True)
        ]
