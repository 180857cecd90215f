"""Logits that are put off on their way to a loss, and turn into an ordinary tensor for any other use.

So a model's own loss, and a user's, need not know that they are split by vocabulary, or not yet computed. The way to a
loss may cast the logits, scale or soft-cap them, and reshape or index all but their last dimension.
"""

from __future__ import annotations

import inspect
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardwise.comm import Group
from shardwise.comm.functional import all_gather, scatter
from shardwise.errors import UsageError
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

TANH = {Tensor.tanh, torch.tanh}
PRODUCTS = {*attributes(Tensor, "mul __mul__ __rmul__"), torch.mul}
QUOTIENTS = {*attributes(Tensor, "div __truediv__"), torch.div}
_CASTS = set(attributes(Tensor, "float double bfloat16 half contiguous"))
_RESHAPES = {*attributes(Tensor, "view reshape flatten"), torch.reshape, torch.flatten}
_WATCHES = {Tensor.retain_grad, Tensor.register_hook}
_CROSS_ENTROPY = inspect.signature(functional.cross_entropy)


class LogitSource(ABC):
    """What it takes to make some logits. It is never changed: an operation on the logits gives another."""

    rows: Tensor  # one for each token, with the logits' shape but for the last dimension

    @property
    @abstractmethod
    def width(self) -> int: ...

    @property
    @abstractmethod
    def dtype(self) -> torch.dtype: ...

    @property
    def inputs(self) -> Sequence[Tensor | None]:
        """Those that get a gradient from the logits."""
        return (self.rows,)

    @abstractmethod
    def whole(self) -> Tensor: ...

    @abstractmethod
    def backward(self, grad: Tensor) -> Sequence[Tensor | None]:
        """The gradients of the `inputs`, given that of `whole`."""

    @abstractmethod
    def mapped(self, func: Any, rest: Sequence[Any], kwargs: dict[str, Any]) -> LogitSource | None:
        """After a cast, a product with a number or `tanh`. None if that takes the whole logits, as for the next."""

    @abstractmethod
    def loss(self, target: Tensor, ignore_index: int, reduction: str, label_smoothing: float) -> Tensor | None:
        """The cross-entropy, in fp32 or wider."""

    def with_rows(self, rows: Tensor) -> LogitSource:
        return replace(self, rows=rows)  # type: ignore[type-var]


@dataclass(eq=False)
class SplitVocabulary(LogitSource):
    """The rows hold the logits of this tensor rank's tokens."""

    rows: Tensor
    cut: Cut
    group: Group

    @property
    def width(self) -> int:
        return self.cut.size

    @property
    def dtype(self) -> torch.dtype:
        return self.rows.dtype

    def whole(self) -> Tensor:
        return all_gather(self.rows, self.cut, self.group)

    def backward(self, grad: Tensor) -> Sequence[Tensor | None]:
        return (scatter(grad, self.cut, self.group),)

    def mapped(self, func: Any, rest: Sequence[Any], kwargs: dict[str, Any]) -> LogitSource:
        return self.with_rows(func(self.rows, *rest, **kwargs))

    def loss(self, target: Tensor, ignore_index: int, reduction: str, label_smoothing: float) -> Tensor:
        return split_cross_entropy(self.rows, target, self.cut, self.group, ignore_index, reduction, label_smoothing)


class _StandIn(torch.autograd.Function):
    """One NaN in the shape of the whole logits. A gradient that is sent to it still finds its way."""

    @staticmethod
    def forward(ctx: Any, source: LogitSource, *_: Tensor | None) -> Tensor:
        ctx.source = source
        nan = source.rows.new_full((), torch.nan, dtype=source.dtype)
        return make_subclass(LazyLogits, nan.expand(*source.rows.shape[:-1], source.width))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.source.backward(grad)


@dataclass(eq=False)
class _State:
    source: LogitSource
    parent: LazyLogits | None = None
    derive: Callable[[Tensor], Tensor] | None = None  # makes the whole value from the parent's
    children: list[weakref.ref[LazyLogits]] = field(default_factory=list)
    has_loss: bool = False  # whose gradient goes past these logits


class LazyLogits(Tensor):
    _state: _State

    @classmethod
    def of(cls, source: LogitSource) -> LazyLogits:
        logits = _StandIn.apply(source, *source.inputs)
        logits._state = _State(source)
        return logits

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For what gets past `__torch_function__`, as `torch.tensor` does. Autograd has seen it."""
        with torch.no_grad():
            args, kwargs = tree_map_only(LazyLogits, lambda logits: logits._state.source.whole(), (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if needs_no_values(func):
            with plain_subclasses(), torch_dispatch_off():
                return func(*args, **kwargs)
        found = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, LazyLogits)]
        if len(found) == 1 and args and args[0] is found[0]:
            result = _loss(args, kwargs) if func is functional.cross_entropy else _derived(func, args, kwargs)
            if result is not None:
                return result
        if not found:
            raise TypeError(f"Cannot find the logits among the arguments of {func}. Pass logits.clone().")
        if func in _WATCHES and found[0]._state.has_loss:
            raise UsageError(
                "The loss was computed without whole logits, so they get no gradient from it. Watch them first, and "
                "then compute the loss from them yourself."
            )
        for logits in found:
            _make_whole(logits)
        return func(*args, **kwargs)


def _loss(args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    bound = _CROSS_ENTROPY.bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    logits, target = given.pop("input"), given.pop("target")
    source, unusual = logits._state.source, [given.pop(name) for name in ("weight", "size_average", "reduce")]
    known = given["reduction"] in ("mean", "sum", "none") and 0 <= given["label_smoothing"] <= 1
    by_token = source.rows.dim() == 2 and target.shape == source.rows.shape[:1] and target.dtype == torch.int64
    if not known or not by_token or any(option is not None for option in unusual):
        return None
    if (loss := source.loss(target, **given)) is None:
        return None
    while logits is not None:
        logits._state.has_loss, logits = logits._state.has_loss or loss.requires_grad, logits._state.parent
    return loss if torch.is_autocast_enabled(loss.device.type) else loss.to(source.dtype)


def _derived(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The result of `func` as lazy logits, if it leaves the vocabulary's dimension alone."""
    parent, *rest = args
    source, derived = parent._state.source, None
    if parent.requires_grad and not torch.is_grad_enabled():
        return None
    if func in _RESHAPES:
        like = func(torch.empty(parent.shape, dtype=parent.dtype, device="meta"), *rest, **kwargs)
        if like.shape[-1] == source.width and like.dtype == parent.dtype:
            derived = source.with_rows(source.rows.reshape(*like.shape[:-1], source.rows.shape[-1]))
    elif func is Tensor.__getitem__:
        if _spares_last_dimension(rest[0] if isinstance(rest[0], tuple) else (rest[0],), parent.dim()):
            derived = source.with_rows(source.rows[rest[0]])
    elif _acts_on_each_element(func, [*rest, *kwargs.values()]):
        derived = source.mapped(func, rest, kwargs)
    if derived is None:
        return None
    child = LazyLogits.of(derived)
    child._state.parent, child._state.derive = parent, lambda whole: func(whole, *rest, **kwargs)
    parent._state.children.append(weakref.ref(child))
    return child


def _acts_on_each_element(func: Any, options: list[Any]) -> bool:
    if func is Tensor.to:
        return all(isinstance(option, torch.dtype) and option.is_floating_point for option in options)
    if func in PRODUCTS or func in QUOTIENTS:
        return len(options) == 1 and isinstance(options[0], int | float)
    return (func in _CASTS or func in TANH) and not options


def _spares_last_dimension(index: tuple[Any, ...], dimensions: int) -> bool:
    if index and isinstance(index[-1], slice) and index[-1] == slice(None):
        return True
    if not all(isinstance(item, int | slice | Tensor) for item in index):
        return False
    masks = (torch.bool, torch.uint8)
    return sum(item.dim() if isinstance(item, Tensor) and item.dtype in masks else 1 for item in index) < dimensions


def _make_whole(logits: Tensor) -> None:
    """And all their living relatives, so that views and copies behave as they should."""
    if not isinstance(logits, LazyLogits):
        return
    while logits._state.parent is not None:
        logits = logits._state.parent
    source = logits._state.source
    with torch.inference_mode(logits.is_inference()), torch.set_grad_enabled(logits.requires_grad):
        _turn_into(logits, source.whole())


def _turn_into(logits: LazyLogits, whole: Tensor) -> None:
    state = vars(logits).pop("_state")
    logits.__class__ = Tensor  # type: ignore[assignment]
    swap_contents(logits, whole)
    for reference in state.children:
        if (child := reference()) is not None and child._state.derive is not None:
            derived = child._state.derive(logits)
            _turn_into(child, derived.view_as(derived) if derived is logits else derived)
