"""What a stage-3 parameter is while it is sharded: the whole tensor to every reader, gathered when one looks."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import CodeType
from typing import Any, Protocol

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from shardwise.errors import UsageError
from shardwise.nn.placeholder import accessed_property, attributes, needs_no_values
from shardwise.train.slots import Slot, reshaped

LINK = "_shardwise"
_Tensor: Any = torch.Tensor


class Gatherer(Protocol):
    listing_state: bool

    def is_pinned(self, slot: Slot) -> bool: ...

    def weight(self, slot: Slot, differentiable: bool) -> torch.Tensor: ...

    def assign(self, slot: Slot, whole: torch.Tensor) -> None: ...

    def saving(self) -> AbstractContextManager[None]: ...


_ABOUT_GRADIENTS = set(
    attributes(_Tensor, "requires_grad_ retain_grad register_hook register_post_accumulate_grad_hook")
)
_NEED_AN_ADDRESS = set(attributes(_Tensor, "data_ptr storage untyped_storage _typed_storage share_memory_"))
_DIFFERENTIATE = {torch.autograd.grad, torch.autograd.backward}


class WatchedWeight(torch.Tensor):
    """A gathered weight whose version counts edits through `.data` too. torch.compile refuses such a subclass."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @property  # type: ignore[override]
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        if (values.shape, values.dtype, values.device) != (self.shape, self.dtype, self.device):
            raise reshaped("A weight")
        self.detach().copy_(values.detach())


@functools.cache
def mentions_data(module_class: type) -> bool:
    """Whether the methods that users wrote for this class read an attribute called `data`."""
    methods = (
        inspect.unwrap(member)
        for base in module_class.__mro__
        if not base.__module__.startswith("torch.")
        for member in vars(base).values()
        if inspect.isfunction(member) and member.__name__ not in ("__init__", "reset_parameters")
    )
    return any(_mentions_data(method.__code__) for method in methods if inspect.isfunction(method))


def _mentions_data(code: CodeType) -> bool:
    return "data" in code.co_names or any(_mentions_data(inner) for inner in code.co_consts if inspect.iscode(inner))


class ShardedParameter(nn.Parameter):
    """Its own storage is one NaN, expanded to the whole shape."""

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, accessed = getattr(func, "__name__", ""), accessed_property(func)
        if func in _ABOUT_GRADIENTS or needs_no_values(func):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if func in _DIFFERENTIATE:
            return _differentiate(func, args, kwargs)
        first = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, ShardedParameter))
        slot, gatherer = _link(first)
        if func is _Tensor.detach and gatherer.listing_state:
            return _stand_in(first)
        if func in _NEED_AN_ADDRESS and not gatherer.is_pinned(slot):
            raise _cannot_save(slot)
        if accessed == "data" and name == "__get__":
            return gatherer.weight(slot, differentiable=False)
        if accessed == "data":
            return gatherer.assign(slot, args[1].detach())
        wholes, kwargs = tree_map_only(ShardedParameter, _whole, (args, kwargs))
        with gatherer.saving():
            result = func(*wholes, **kwargs)
        in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
        return args[0] if in_place and args and result is wholes[0] else result

    def is_contiguous(self, *args: Any, **kwargs: Any) -> bool:
        return self._on_meta().is_contiguous(*args, **kwargs)

    def stride(self, *args: Any, **kwargs: Any) -> Any:
        return self._on_meta().stride(*args, **kwargs)

    def _on_meta(self) -> torch.Tensor:
        return torch.empty(self.shape, device="meta")

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"ShardedParameter({_link(self)[0].name}, shape={tuple(self.shape)}, dtype={self.dtype})"

    def __format__(self, spec: str) -> str:
        return format(self.detach(), spec) if spec else repr(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return memo.setdefault(id(self), nn.Parameter(self.data.clone(), self.requires_grad))

    def __reduce_ex__(self, protocol: Any) -> Any:
        slot, gatherer = _link(self)
        if not gatherer.is_pinned(slot):
            raise _cannot_save(slot)
        return nn.Parameter(self.data, self.requires_grad).__reduce_ex__(protocol)


def shard_parameter(slot: Slot, gatherer: Gatherer) -> None:
    slot.param.__dict__[LINK] = slot, gatherer
    slot.param.__class__ = _sharded_class(type(slot.param))


@functools.cache
def _sharded_class(original: type) -> Any:
    return ShardedParameter if original is nn.Parameter else type(original.__name__, (ShardedParameter, original), {})


def _link(param: torch.Tensor) -> tuple[Slot, Gatherer]:
    return param.__dict__[LINK]


def _whole(param: ShardedParameter) -> torch.Tensor:
    slot, gatherer = _link(param)
    return gatherer.weight(slot, differentiable=param is slot.param)


def _stand_in(param: ShardedParameter) -> torch.Tensor:
    """An entry of `state_dict()`: detached, and gathered only if someone reads it."""
    with torch._C.DisableTorchFunctionSubclass():
        entry = torch.Tensor._make_subclass(ShardedParameter, param.detach(), False)
    entry.__dict__[LINK] = _link(param)
    return entry


def _differentiate(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Names parameters by their place in the graph, since gathering must stay on during the backward pass."""

    def edge(param: ShardedParameter) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return torch.autograd.graph.get_gradient_edge(param)

    with_edges, options = tree_map_only(ShardedParameter, edge, (args, kwargs))
    if not options.pop("materialize_grads", False):
        return func(*with_edges, **options)
    grads = func(*with_edges, **{**options, "allow_unused": True})
    return tuple(torch.zeros_like(like) if grad is None else grad for grad, like in zip(grads, args[1], strict=True))


def _cannot_save(slot: Slot) -> UsageError:
    return UsageError(
        f"{slot.name} is sharded over the ranks, so it has no memory of its own to save or point to. Call "
        "engine.export(folder) on every rank, or work inside `with shardwise.zero.GatheredParameters(...)`. "
        "With torch.compile, compile the blocks and not the whole model."
    )
