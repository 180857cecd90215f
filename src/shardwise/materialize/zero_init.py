"""What a parameter is under `zero.Init` and until `initialize`: the whole tensor to every reader and writer."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from shardwise.comm import Mesh
from shardwise.materialize.marks import MarkedAsSharded
from shardwise.materialize.precision import kept_in_float32
from shardwise.materialize.recording.recorder import callers
from shardwise.materialize.spread import LINK, Spread, placeholder, settle, spread_of
from shardwise.nn.placeholder import attributes, is_listing_state, needs_no_values
from shardwise.torch_internals import make_subclass, plain_subclasses, tree_leaves, tree_map_only

_Tensor: Any = torch.Tensor
_ABOUT_GRADIENTS = set(attributes(_Tensor, "requires_grad_ register_hook register_post_accumulate_grad_hook"))
_ADDRESSES = set(attributes(_Tensor, "data_ptr storage untyped_storage _typed_storage share_memory_"))
_thread = threading.local()


@contextmanager
def spreading(mesh: Mesh, dtype: torch.dtype | None) -> Iterator[None]:
    """Collective. Each parameter that a module of this thread gets in the block is spread over the ranks."""
    outer = getattr(_thread, "block", None)
    made: list[Spread] = []
    modules: dict[nn.Module, None] = {}  # that got a parameter or a child
    _thread.block = mesh, made, modules
    try:
        with (
            nn.modules.module.register_module_parameter_registration_hook(_note_parameter),
            nn.modules.module.register_module_module_registration_hook(_note_parent),
        ):
            yield
    finally:
        _thread.block = outer
    mesh.barrier("leaving zero.Init")
    settle([spread for spread in made if spread.is_whole])
    if dtype is not None:
        _cast(made, list(modules), dtype)


def _cast(made: list[Spread], modules: list[nn.Module], dtype: torch.dtype) -> None:
    inner = {child for module in modules for child in module.children()}
    kept = set()
    for model in (module for module in modules if module not in inner):
        names = kept_in_float32(model, dtype)
        kept |= {spread_of(param) for name, param in model.named_parameters() if name in names}
    for spread in made:
        if type(spread.param) is SpreadParameter:
            spread.cast(torch.float32 if spread in kept else dtype)


@contextmanager
def handing_over() -> Iterator[None]:
    """Around an engine's set-up, which may itself be inside `zero.Init`."""
    outer, Spread.handing_over = Spread.handing_over, True
    try:
        yield
    finally:
        Spread.handing_over = outer


def spread_out(param: nn.Parameter, mesh: Mesh, maker: nn.Module | None = None) -> Spread:
    """Collective. The parameters before it are cut up now, but for those that its `maker` has yet to initialize."""
    spread = Spread(param, mesh, maker)
    param.__class__ = SpreadParameter
    settle([each for each in Spread.unsharded[:-1] if each.mesh is mesh and not each.is_made_by(maker)])
    return spread


def _note_parameter(module: nn.Module | None, name: str, param: nn.Parameter | None) -> None:
    """Other kinds of parameter (lazy, quantized, on meta) stay as they are."""
    block = getattr(_thread, "block", None)
    if block is None or Spread.handing_over or type(param) is not nn.Parameter:
        return
    if param.layout == torch.strided and param.is_floating_point() and not param.is_meta and param.numel():
        mesh, made, _ = block
        _note_parent(module, name, None)
        made.append(spread_out(param, mesh, module))


def _note_parent(module: nn.Module | None, name: str, child: nn.Module | None) -> None:
    if module is not None and (block := getattr(_thread, "block", None)) is not None:
        block[2][module] = None


class SpreadParameter(MarkedAsSharded, nn.Parameter):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        needed = []
        if func is _Tensor.detach and is_listing_state():
            return _Entry.of(args[0].__dict__[LINK])
        if func is _Tensor.detach and next(callers()).f_code is nn.Parameter.__new__.__code__:
            return make_subclass(cls, args[0].data)
        if not (func in _ABOUT_GRADIENTS or needs_no_values(func) or (func in _ADDRESSES and Spread.handing_over)):
            args, kwargs = tree_map_only(_Entry, _Entry.values_now, (args, kwargs))
            needed = [leaf.__dict__[LINK] for leaf in tree_leaves((args, kwargs)) if type(leaf) is cls]
        for spread in needed:
            spread.uses += 1
        try:
            for spread in needed:
                spread.need()
            with plain_subclasses():
                return func(*args, **(kwargs or {}))
        finally:
            for spread in () if func in _ADDRESSES else needed:  # nobody says when an address is no longer used
                spread.uses -= 1

    def __setattr__(self, name: str, value: Any) -> None:
        """`nn.Parameter(p)`, as in weight norm, insists that `p.detach()` has our class, and then marks the result.

        Only then can that become what was meant: an ordinary parameter over the same memory.
        """
        if name == "_is_param" and LINK not in self.__dict__:
            self.__class__ = nn.Parameter  # type: ignore[assignment]
        else:
            super().__setattr__(name, value)

    def _is_pinned(self) -> bool:
        return self.__dict__[LINK].pins > 0

    @property
    def ds_id(self) -> int:
        return self.__dict__[LINK].number

    @property
    def ds_tensor(self) -> torch.Tensor:
        spread = self.__dict__[LINK]
        return spread.rows().own(self.data) if spread.is_whole else spread.shard

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"ShardedParameter(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __format__(self, spec: str) -> str:
        return format(self.detach(), spec) if spec else repr(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        memo[id(self)] = copy = nn.Parameter(self.data.clone(), self.requires_grad)
        _note_parameter(None, "", copy)
        return copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter(self.data, self.requires_grad).__reduce_ex__(protocol)


class _Entry(torch.Tensor):
    """A value of `state_dict()`, gathered only if someone reads it: transformers lists them for their names."""

    @classmethod
    def of(cls, spread: Spread) -> _Entry:
        entry = make_subclass(cls, placeholder(spread.param, spread.param.dtype))
        entry.__dict__["_parameter"] = spread.param
        return entry

    def values_now(self) -> torch.Tensor:
        return self.__dict__["_parameter"].data

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if needs_no_values(func):
            with plain_subclasses():
                return func(*args, **(kwargs or {}))
        if func in _ADDRESSES:
            args[0].__dict__["_addressed"] = args[0].values_now()  # which keeps that memory alive
        args, kwargs = tree_map_only(cls, cls.values_now, (args, kwargs))
        return func(*args, **(kwargs or {}))

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.values_now().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.values_now().__reduce_ex__(protocol)
