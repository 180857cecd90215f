"""The tensors that scripts hold: stand-ins, and views of mirrors. Every operation on one passes through `_call`."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise.errors import UsageError
from shardwise.layout import Cut
from shardwise.nn.placeholder import accessed_property, attributes, is_listing_state, needs_no_values, poison
from shardwise.parallel.cuts import HasCut
from shardwise.torch_internals import (
    make_subclass,
    outside_transforms,
    plain_subclasses,
    refill,
    schema_of,
    storage_address,
    torch_dispatch_off,
    tree_leaves,
    tree_map_only,
    version_of,
)
from shardwise.train.zero.access.mirrors import Mirror, Mirrors
from shardwise.train.zero.access.sources import GradientSource, StateSource, TensorSource, WeightSource
from shardwise.train.zero.access.standing import LINK, stand_for

_aten: Any = torch.ops.aten
_ABOUT_GRADIENTS = set(
    attributes(Tensor, "requires_grad_ retain_grad register_hook register_post_accumulate_grad_hook")
)
_NEED_AN_ADDRESS = set(attributes(Tensor, "data_ptr storage untyped_storage _typed_storage share_memory_"))
_DIFFERENTIATE = {torch.autograd.grad, torch.autograd.backward}
_SCALINGS = set(attributes(Tensor, "mul_ div_ __imul__ __itruediv__ __idiv__ zero_"))
_NORMS = {torch.linalg.vector_norm, torch.norm, Tensor.norm}


class Link(NamedTuple):
    """What a stand-in stands for. That of a gradient is weak: the garbage collector cannot see through `p.grad`."""

    find: Callable[[], tuple[TensorSource, Mirrors] | tuple[None, None]]
    generation: int
    name: str

    @classmethod
    def to(cls, source: TensorSource, mirrors: Mirrors) -> Link:
        if not isinstance(source, GradientSource):
            return cls(lambda: (source, mirrors), source.generation, source.name)
        references: Any = weakref.ref(source), weakref.ref(mirrors)
        return cls(lambda: (references[0](), references[1]()), source.generation, source.name)

    def follow(self) -> tuple[Any, Mirrors]:
        source, mirrors = self.find()
        if source is None or mirrors is None or source.generation != self.generation:
            raise _gone(self.name)
        return source, mirrors


def link_of(tensor: Any) -> Link:
    return tensor.__dict__[LINK]


class Whole(Tensor):
    """Passes for a plain tensor with a source's values."""

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _ABOUT_GRADIENTS or needs_no_values(func):
            with plain_subclasses(), torch_dispatch_off():
                return func(*args, **kwargs)
        if func in _DIFFERENTIATE:
            return _differentiate(func, args, kwargs)
        if args and isinstance(args[0], Whole) and (result := args[0]._shortcut(func, args[1:], kwargs)) is not _NONE:
            return result
        return _call(func, args, kwargs)

    def _shortcut(self, func: Any, rest: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result of a method that is not simply run on the mirror."""
        raise NotImplementedError

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), self.detach().clone())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)


_NONE = object()


class View(Whole):
    """Lies on a mirror's memory. It is a class of its own only so that edits are seen as they happen."""

    def _shortcut(self, func: Any, rest: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if accessed_property(func) != "data" or not rest:
            return _NONE
        values = rest[0].detach()
        del self.__dict__[LINK]
        self.__class__ = Tensor  # type: ignore[assignment]
        self.data = values.clone() if isinstance(values, StandIn) else values
        return None


class StandIn(Whole):
    """Its own storage is one NaN, expanded to the whole shape."""

    @classmethod
    def of(cls, source: TensorSource, mirrors: Mirrors) -> StandIn:
        values = _placeholder(source.sharded.layout.shape, source.dtype, source.sharded.working.device)
        with torch.inference_mode(False):
            stand_in = make_subclass(cls, values.data, False)
        stand_in.__dict__[LINK] = Link.to(source, mirrors)
        return stand_in

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For what gets past `__torch_function__`: TorchScript, `torch.tensor` and extensions. Autograd has seen it."""
        first = args[0] if args else None
        if func in (_aten.detach.default, _aten.alias.default) or (
            func is _aten.view.default and tuple(args[1]) == args[0].shape
        ):
            return StandIn.of(*link_of(args[0]).follow())
        result = _call(func, args, kwargs or {}, below_autograd=True)
        return first if schema_of(func).is_mutable and isinstance(first, StandIn) else result

    def _shortcut(self, func: Any, rest: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        source, mirrors = link_of(self).follow()
        is_data = accessed_property(func) == "data"
        if func in _NEED_AN_ADDRESS and isinstance(source, GradientSource) and torch.compiler.is_compiling():
            with plain_subclasses():  # the compiler describes a weight's gradient too
                return func(self, *rest, **kwargs)
        if func in _NEED_AN_ADDRESS and not mirrors.is_pinned(source):
            raise _cannot_save(source)
        if is_data and rest:
            return _assign(self, source, mirrors, rest[0])
        if is_data or func is Tensor.detach:
            if not isinstance(source, WeightSource):
                return StandIn.of(source, mirrors)
            if is_listing_state() and not mirrors.is_pinned(source):
                entry = StandIn.of(source, mirrors)
                return source.entries.setdefault(id(entry), entry)
        if isinstance(source, GradientSource) and func in _SCALINGS and not kwargs and all(map(_is_number, rest)):
            with outside_transforms(), torch.no_grad():
                mirrors.keep_edits([source])
                numbers = "".join(
                    f" by {number.item() if isinstance(number, Tensor) else number:.6g}" for number in rest
                )
                source.make_ready(f"an edit of {source.name}{numbers}")
                source.scale(lambda kept: func(kept, *rest))
            mirrors.outdate([source])
            return self
        if isinstance(source, GradientSource) and func in _NORMS and _asks_for_length(rest, kwargs):
            mirrors.keep_edits([source])
            return mirrors.ask(source, "norm") if source.dtype.is_floating_point else _NONE
        return _NONE

    def is_contiguous(self, *args: Any, **kwargs: Any) -> bool:
        return self._on_meta().is_contiguous(*args, **kwargs)

    def stride(self, *args: Any, **kwargs: Any) -> Any:
        return self._on_meta().stride(*args, **kwargs)

    def _on_meta(self) -> Tensor:
        return torch.empty(self.shape, device="meta")

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        kind = "ShardedParameter" if isinstance(self, nn.Parameter) else "Sharded"
        return f"{kind}({link_of(self).name}, shape={tuple(self.shape)}, dtype={self.dtype})"

    def __format__(self, spec: str) -> str:
        return format(self.detach().clone(), spec) if spec else repr(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A file is usually written by one rank, while the others wait where they cannot help."""
        source, mirrors = link_of(self).follow()
        if not (isinstance(source, GradientSource) or source.is_local or mirrors.is_pinned(source)):
            raise _cannot_save(source)
        values = _call(Tensor.detach, (self,), {}) if mirrors.is_pinned(source) else self.clone()
        plain = nn.Parameter(values, self.requires_grad) if isinstance(self, nn.Parameter) else values
        return plain.__reduce_ex__(protocol)


class ParameterStandIn(StandIn, HasCut, nn.Parameter):
    def cut_for(self, cut: Cut) -> Tensor | None:
        source, mirrors = link_of(self).follow()
        sharded = source.sharded
        if sharded.layout.cut != cut:
            return None
        with outside_transforms():
            mirrors.keep_edits([source], pinned=True)
            local = sharded.leaf.detach() if mirrors.stage3 is None else mirrors.stage3.cut_of(sharded)
            return stand_for(sharded, local, is_cut=True)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return memo.setdefault(id(self), nn.Parameter(self.detach().clone(), self.requires_grad))


def shard_parameter(source: WeightSource, mirrors: Mirrors) -> None:
    """Turns the very object into the stand-in of its weight."""
    param = source.sharded.param
    _refill(
        param, ParameterStandIn, _placeholder(source.sharded.layout.shape, source.dtype, source.sharded.working.device)
    )
    param.__dict__[LINK] = Link.to(source, mirrors)
    param.__class__ = _sharded_class(type(param))


def make_plain(stand_in: Any, values: Tensor) -> None:
    """Turns the very object into an ordinary parameter or tensor."""
    stand_in.__class__ = nn.Parameter if isinstance(stand_in, nn.Parameter) else Tensor
    del stand_in.__dict__[LINK]
    _refill(stand_in, type(stand_in), values)


def _refill(param: nn.Parameter, kind: type, values: Tensor) -> None:
    """Whether torch calls `__torch_dispatch__` is fixed when a tensor is made, so `param.data = values` will not do."""
    with plain_subclasses(), torch.inference_mode(False):
        refill(param, make_subclass(kind, values.data, param.requires_grad))


@functools.cache
def _sharded_class(original: type) -> Any:
    return ParameterStandIn if original is nn.Parameter else type(original.__name__, (ParameterStandIn, original), {})


@functools.cache
def _placeholder(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    with outside_transforms(), torch.inference_mode(False):
        return torch.full((), poison(dtype), dtype=dtype, device=device).expand(shape)


class _Operand(NamedTuple):
    given: Tensor
    plain: Tensor  # what the operation gets in its place
    version: int
    mirror: Mirror
    mirrors: Mirrors
    link: Link


def _call(func: Any, args: Any, kwargs: dict[str, Any], below_autograd: bool = False) -> Any:
    kind = StandIn if below_autograd else Whole
    wholes = {id(leaf): leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, kind)}
    if not wholes:  # they are in a container that we cannot see into, and `__torch_dispatch__` will find them
        with plain_subclasses():
            return func(*args, **kwargs)
    mirrors_used: list[tuple[Mirror, Mirrors]] = []
    try:
        with ExitStack() as stack:
            operands = {key: _open(whole, below_autograd, stack, mirrors_used) for key, whole in wholes.items()}
            return _run(func, args, kwargs, {key: each for key, each in operands.items() if each}, below_autograd)
    finally:
        operands = {}
        for mirror, mirrors in mirrors_used:
            mirror.operations -= 1
            mirrors.let_go(mirror)


def _open(whole: Tensor, below_autograd: bool, stack: ExitStack, used: list[tuple[Mirror, Mirrors]]) -> _Operand | None:
    """None for a view that no longer has a source."""
    if isinstance(whole, View):
        link, mirror = whole.__dict__[LINK]
        stack.callback(setattr, whole, "__class__", View)
        whole.__class__ = Tensor  # type: ignore[assignment]
        source, mirrors = link.find()
        if mirrors is None or mirrors.of(source) is not mirror:
            if mirror.stale:
                raise _gone(link.name)
            return None
    else:
        link = link_of(whole)
        source, mirrors = link.follow()
        mirror = mirrors.open(source)
    mirror.operations += 1
    used.append((mirror, mirrors))
    mirrors.refresh(mirror)
    with outside_transforms():
        if isinstance(whole, ParameterStandIn) and not below_autograd:
            plain = stand_for(source.sharded, mirror.tensor)
        else:
            plain = mirror.tensor.detach() if isinstance(whole, StandIn) else whole
    return _Operand(whole, plain, version_of(plain), mirror, mirrors, link)


def _run(func: Any, args: Any, kwargs: dict[str, Any], operands: dict[int, _Operand], below_autograd: bool) -> Any:
    def plain(stand_in: Tensor) -> Tensor:
        operand = operands[id(stand_in)]
        source = operand.mirror.source
        if (
            isinstance(source, StateSource)
            and operand.given is not target
            and _dtype_of(target) == source.sharded.dtype
        ):
            return operand.plain.to(source.sharded.dtype)  # beside a 16-bit weight, PyTorch's state has 16 bits
        return operand.plain

    target = args[0] if args else None
    args, kwargs = tree_map_only(StandIn, plain, (args, kwargs))
    with ExitStack() as stack:
        for mirrors in {operand.mirrors for operand in operands.values()}:
            stack.enter_context(mirrors.saving())
        result = func(*args, **kwargs)
    unseen = schema_of(func).is_mutable if below_autograd else _counts_no_edits(func)
    for operand in operands.values():
        operand.mirror.exposed |= unseen
        edited = version_of(operand.plain) != operand.version
        if (edited or unseen) and isinstance(operand.given, StandIn) and _has_left_its_mirror(operand):
            _rebind(operand)
        elif edited:
            operand.mirrors.edited(operand.mirror)
        result = operand.given if edited and result is operand.plain else result
    for tensor in () if below_autograd else result if isinstance(result, tuple) else (result,):
        _mark_view(tensor, operands)
    return result


def _counts_no_edits(func: Any) -> bool:
    """Torch's collectives and fused optimizers write with no trace in a tensor's version."""
    module, name = (getattr(func, key, None) or "" for key in ("__module__", "__name__"))
    return module.startswith("torch.distributed") or name.startswith("_fused_")


def _has_left_its_mirror(operand: _Operand) -> bool:
    """As after `set_` or `t_`, which change where a tensor lies and not what lies there."""
    plain, mirror = operand.plain, operand.mirror.tensor
    return (plain.data_ptr(), plain.shape, plain.stride()) != (mirror.data_ptr(), mirror.shape, mirror.stride())


def _rebind(operand: _Operand) -> None:
    if not isinstance(operand.given, ParameterStandIn):
        raise UsageError(
            f"Cannot reshape {operand.link.name} in place, or set it to other memory. Use the out-of-place form, or "
            "copy_."
        )
    _assign(operand.given, operand.mirror.source, operand.mirrors, operand.plain)


def _mark_view(tensor: Any, operands: dict[int, _Operand]) -> None:
    if type(tensor) is not Tensor or id(tensor) in operands or not storage_address(tensor) or not tensor.numel():
        return
    for _, _, _, mirror, mirrors, link in operands.values():
        if storage_address(tensor) != mirror.address or mirror.pins or mirrors.in_pass:
            continue
        if 0 <= tensor.data_ptr() - mirror.tensor.data_ptr() < mirror.tensor.nbytes:
            tensor.__class__, tensor.__dict__[LINK] = View, (link, mirror)
            return


def _assign(stand_in: Tensor, source: TensorSource, mirrors: Mirrors, values: Tensor) -> None:
    """`stand_in.data = values`."""
    if isinstance(values, StandIn):
        if link_of(values).follow()[0] is source:
            return
        values = values.clone()
    with plain_subclasses():
        if isinstance(values, View) and (viewed := values.__dict__[LINK][1]).stale:
            values.__dict__[LINK][0].follow()[1].refresh(viewed)
        values = values.data
    mirror = mirrors.of(source)
    if mirror is not None and values.data_ptr() == mirror.tensor.data_ptr() and values.is_contiguous():
        return  # as after `model.to` its own device
    if isinstance(source, WeightSource) and isinstance(stand_in, ParameterStandIn):
        source.sharded.check_like(values, source.sharded.layout.shape)
        while source.entries:  # a state dict keeps the old values
            make_plain(source.entries.popitem()[1], mirrors.open(source).tensor)
        mirrors.assign(source, values)
        return
    source.sharded.check_like(values, source.sharded.layout.shape, source.dtype)
    stand_in.copy_(values)


def _differentiate(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Names parameters by their place in the graph, since gathering must stay on during the backward pass."""

    def plain(whole: Whole) -> Any:
        if not whole.requires_grad and not isinstance(whole, ParameterStandIn):
            return whole.clone()
        with plain_subclasses():
            return torch.autograd.graph.get_gradient_edge(whole)

    with_edges, options = tree_map_only(Whole, plain, (args, kwargs))
    if not options.pop("materialize_grads", False):
        return func(*with_edges, **options)
    grads = func(*with_edges, **{**options, "allow_unused": True})
    return tuple(torch.zeros_like(like) if grad is None else grad for grad, like in zip(grads, args[1], strict=True))


def _dtype_of(value: Any) -> torch.dtype | None:
    return value.dtype if isinstance(value, Tensor) else None


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (type(value) is Tensor and value.dim() == 0)


def _asks_for_length(rest: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a norm's arguments mean the 2-norm of all elements."""
    orders = [*rest[:1], *(kwargs[key] for key in ("p", "ord") if key in kwargs)]
    others = [*rest[1:], *(value for key, value in kwargs.items() if key not in ("p", "ord"))]
    return all(order in (2, "fro") for order in orders) and all(other is None or other is False for other in others)


def _gone(name: str) -> UsageError:
    return UsageError(
        f"This tensor was {name} before the last step or zero_grad, and the engine has reused its memory. To keep a "
        "gradient, clone it."
    )


def _cannot_save(source: TensorSource) -> UsageError:
    if isinstance(source, WeightSource):
        remedy = (
            "Call engine.export(folder) on every rank, or work inside `with shardwise.zero.GatheredParameters(...)`."
        )
    elif isinstance(source, StateSource):
        remedy = (
            "Call engine.save_checkpoint, or save the result of copy.deepcopy(optimizer.state_dict()), on every rank."
        )
    else:
        remedy = "Clone it."
    return UsageError(f"Each rank has only a part of {source.name}, so it has no memory to save or point to. {remedy}")
