"""Logits that stay cut by vocabulary on their way to a loss, and turn into an ordinary tensor for any other use.

So a model's own loss, and a user's, need not know of the split. The way to a loss may cast the logits, scale them,
and reshape or index all but their last dimension.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardwise.comm import Group
from shardwise.comm.functional import all_gather, scatter
from shardwise.layout import Cut
from shardwise.nn.cross_entropy import split_cross_entropy
from shardwise.nn.placeholder import attributes, needs_no_values
from shardwise.torch_internals import (
    make_subclass,
    plain_subclasses,
    swap_contents,
    torch_dispatch_off,
    tree_leaves,
    tree_map_only,
)

_CASTS = {*attributes(Tensor, "float double bfloat16 half contiguous tanh"), torch.tanh}
_SCALINGS = {*attributes(Tensor, "mul div __mul__ __rmul__ __truediv__"), torch.mul, torch.div}
_RESHAPES = {*attributes(Tensor, "view reshape flatten"), torch.reshape, torch.flatten}
_CROSS_ENTROPY = inspect.signature(functional.cross_entropy)


class _StandIn(torch.autograd.Function):
    """One NaN in the shape of the whole logits. A gradient that is sent to it still finds its way."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, cut: Cut, group: Group) -> Tensor:
        ctx.cut, ctx.group = cut, group
        return make_subclass(SplitLogits, local.new_full((), torch.nan).expand(*local.shape[:-1], cut.size))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return scatter(grad, ctx.cut, ctx.group), None, None


@dataclass(eq=False)
class _State:
    local: Tensor
    cut: Cut
    group: Group
    parent: SplitLogits | None = None
    derive: Callable[[Tensor], Tensor] | None = None  # makes the whole value from the parent's
    children: list[weakref.ref[SplitLogits]] = field(default_factory=list)


class SplitLogits(Tensor):
    _state: _State

    @classmethod
    def of(cls, local: Tensor, cut: Cut, group: Group) -> SplitLogits:
        logits = _StandIn.apply(local, cut, group)
        logits._state = _State(local, cut, group)
        return logits

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For what gets past `__torch_function__`, as `torch.tensor` does. Autograd has seen it."""

        def whole(logits: SplitLogits) -> Tensor:
            return logits._state.group.all_gather(logits._state.local, logits._state.cut, -1)

        args, kwargs = tree_map_only(SplitLogits, whole, (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if needs_no_values(func):
            with plain_subclasses(), torch_dispatch_off():
                return func(*args, **kwargs)
        found = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, SplitLogits)]
        if len(found) == 1 and args and args[0] is found[0]:
            result = _loss(args, kwargs) if func is functional.cross_entropy else _derived(func, args, kwargs)
            if result is not None:
                return result
        if not found:
            raise TypeError(f"Cannot find the logits among the arguments of {func}. Pass logits.clone().")
        for logits in found:
            _gather(logits)
        return func(*args, **kwargs)


def _loss(args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    given = _CROSS_ENTROPY.bind(*args, **kwargs).arguments
    state, target = given.pop("input")._state, given.pop("target")
    unusual = [given.pop(name, None) for name in ("weight", "size_average", "reduce")]
    known = given.get("reduction", "mean") in ("mean", "sum", "none") and 0 <= given.get("label_smoothing", 0) <= 1
    by_token = state.local.dim() == 2 and target.shape == state.local.shape[:1] and target.dtype == torch.int64
    if not known or not by_token or any(option is not None for option in unusual):
        return None
    loss = split_cross_entropy(state.local, target, state.cut, state.group, **given)
    return loss if torch.is_autocast_enabled(loss.device.type) else loss.to(state.local.dtype)


def _derived(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The result of `func` as split logits, if it leaves the vocabulary's dimension alone."""
    parent, *rest = args
    state = parent._state
    if state.local.requires_grad and not torch.is_grad_enabled():
        return None
    if func in _RESHAPES:
        like = func(torch.empty(parent.shape, dtype=parent.dtype, device="meta"), *rest, **kwargs)
        if like.shape[-1] != state.cut.size or like.dtype != parent.dtype:
            return None
        local = state.local.reshape(*like.shape[:-1], state.local.shape[-1])
    elif _acts_alike_on_each_token(func, state.local, rest, kwargs):
        local = func(state.local, *rest, **kwargs)
    else:
        return None
    child = SplitLogits.of(local, state.cut, state.group)
    child._state.parent, child._state.derive = parent, lambda whole: func(whole, *rest, **kwargs)
    state.children.append(weakref.ref(child))
    return child


def _acts_alike_on_each_token(func: Any, local: Tensor, rest: list[Any], kwargs: dict[str, Any]) -> bool:
    options = [*rest, *kwargs.values()]
    if func is Tensor.to:
        return all(isinstance(option, torch.dtype) and option.is_floating_point for option in options)
    if func in _SCALINGS:
        return all(isinstance(option, int | float) for option in options)
    if func is Tensor.__getitem__:
        return _spares_last_dimension(rest[0] if isinstance(rest[0], tuple) else (rest[0],), local.dim())
    return func in _CASTS and not options


def _spares_last_dimension(index: tuple[Any, ...], dimensions: int) -> bool:
    if index and isinstance(index[-1], slice) and index[-1] == slice(None):
        return True
    if not all(isinstance(item, int | slice | Tensor) for item in index):
        return False
    masks = (torch.bool, torch.uint8)
    return sum(item.dim() if isinstance(item, Tensor) and item.dtype in masks else 1 for item in index) < dimensions


def _gather(logits: Tensor) -> None:
    """Makes these logits whole, and all their living relatives, so that views and copies behave as they should."""
    if not isinstance(logits, SplitLogits):
        return
    while logits._state.parent is not None:
        logits = logits._state.parent
    state = logits._state
    with torch.inference_mode(state.local.is_inference()), torch.enable_grad():
        _turn_into(logits, all_gather(state.local, state.cut, state.group))


def _turn_into(logits: SplitLogits, whole: Tensor) -> None:
    state = vars(logits).pop("_state")
    logits.__class__ = Tensor  # type: ignore[assignment]
    swap_contents(logits, whole)
    for reference in state.children:
        if (child := reference()) is not None and child._state.derive is not None:
            derived = child._state.derive(logits)
            _turn_into(child, derived.view_as(derived) if derived is logits else derived)
