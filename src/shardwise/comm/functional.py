"""A group's collectives as differentiable functions, in pairs that are each other's derivative.

A value that is the same on all ranks has its whole gradient on each. So where it goes into the ranks' own work, by
`copy_to_group` (Megatron's f), its gradients must be added up. Where that work is added up, by `all_reduce` (g), the
gradient passes unchanged. Under `torch.compile` each collective is one operator of the graph.

A weight's gradient is the mean of the sequence ranks'. That is right for work that they all repeat, so in the work on a
rank's own tokens, from `split_tokens` to `join_tokens`, gradients are multiplied by the number of ranks.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.comm.group import Group
from shardwise.layout import Cut, Part
from shardwise.torch_internals import function_of, is_transformed, keep_in_order


@keep_in_order
@torch.library.custom_op("shardwise::all_reduce", mutates_args=())
def _all_reduce(term: Tensor, group: int) -> Tensor:
    result = term.clone(memory_format=torch.contiguous_format)
    Group.by_number[group].all_reduce(result)
    return result


@keep_in_order
@torch.library.custom_op("shardwise::all_gather", mutates_args=())
def _all_gather(local: Tensor, size: int, parts: list[int], pad_to: int | None, group: int) -> Tensor:
    fields = (parts[first : first + 4] for first in range(0, len(parts), 4))
    cut = Cut(0, tuple(Part(size, unit, groups or None, bool(shared)) for size, unit, groups, shared in fields), pad_to)
    return Group.by_number[group].all_gather(local, cut, -1)


@keep_in_order
@torch.library.custom_op("shardwise::all_to_all", mutates_args=())
def _all_to_all(rows: Tensor, sent: list[int], received: list[int], group: int) -> Tensor:
    return Group.by_number[group].all_to_all(rows, sent, received)


_all_reduce.register_fake(lambda term, *_: term.new_empty(term.shape))
_all_gather.register_fake(lambda local, size, *_: local.new_empty(*local.shape[:-1], size))
_all_to_all.register_fake(lambda rows, _, received, __: rows.new_empty(sum(received), *rows.shape[1:]))
OPERATORS = [getattr(torch.ops.shardwise, name).default for name in ("all_reduce", "all_gather", "all_to_all")]


def _is_differentiated(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def _summed(term: Tensor, group: Group, may_overwrite: bool) -> Tensor:
    if torch.compiler.is_compiling():
        return _all_reduce(term, group.number)
    may_overwrite = may_overwrite and not is_transformed()  # a dispatch mode may keep the term, and not see the sum
    result = term.contiguous() if may_overwrite else term.clone(memory_format=torch.contiguous_format)
    group.all_reduce(result)
    return result


class _CopyToGroup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, same: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return same.view_as(same)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        summed = all_reduce(grad, ctx.group) if _is_differentiated(grad) else _summed(grad, ctx.group, False)
        return summed, None


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, term: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return _summed(term, group, False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return copy_to_group(grad, ctx.group), None


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, cut: Cut, group: Group, dim: int) -> Tensor:
        ctx.cut, ctx.group, ctx.dim = cut, group, dim
        if not torch.compiler.is_compiling():
            return group.all_gather(local, cut, dim)
        parts = [number for part in cut.parts for number in (part.size, part.unit, part.groups or 0, int(part.shared))]
        return _all_gather(local.movedim(dim, -1), cut.size, parts, cut.pad_to, group.number).movedim(-1, dim)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return scatter(grad, ctx.cut, ctx.group, ctx.dim), None, None, None


class _Scatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, cut: Cut, group: Group, dim: int) -> Tensor:
        ctx.cut, ctx.group, ctx.dim = cut, group, dim
        return group.local_part(whole, cut, dim, padded=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return all_gather(grad, ctx.cut, ctx.group, ctx.dim), None, None, None


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: Group, tag: int) -> Tensor:
        ctx.sent, ctx.received, ctx.group, ctx.tag = sent, received, group, tag
        if torch.compiler.is_compiling():
            return _all_to_all(rows, sent, received, group.number)
        return group.all_to_all(rows, sent, received, tag)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None, None]:
        return all_to_all(grad, ctx.received, ctx.sent, ctx.group, ctx.tag + 1), None, None, None, None


class _Rescale(torch.autograd.Function):
    """Its second derivative has the first factor again, as that of a plain product would."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, factor: float, of_gradient: float) -> Tensor:
        ctx.factors = of_gradient, factor
        return values.detach() if factor == 1 else values * factor

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return rescale(grad, *ctx.factors), None, None


def copy_to_group(same: Tensor, group: Group) -> Tensor:
    return _CopyToGroup.apply(same, group) if _is_differentiated(same) else same


def all_reduce(term: Tensor, group: Group) -> Tensor:
    """The sum of the ranks' terms. It may overwrite `term`."""
    return _AllReduce.apply(term, group) if _is_differentiated(term) else _summed(term, group, True)


def all_gather(local: Tensor, cut: Cut, group: Group, dim: int = -1) -> Tensor:
    """All features, from each rank's own, which come without padding."""
    return _AllGather.apply(local, cut, group, dim)


def scatter(whole: Tensor, cut: Cut, group: Group, dim: int = -1) -> Tensor:
    """This rank's features of a tensor that is the same on all ranks."""
    return _Scatter.apply(whole, cut, group, dim)


def all_to_all(rows: Tensor, sent: Sequence[int], received: Sequence[int], group: Group, tag: int = 0) -> Tensor:
    """Sends each rank so many of the rows, in order. Its derivative sends their gradients back."""
    return _AllToAll.apply(rows, list(sent), list(received), group, tag)


def rescale(values: Tensor, factor: float, of_gradient: float) -> Tensor:
    return _Rescale.apply(values, factor, of_gradient)


def split_tokens(whole: Tensor, dim: int, group: Group) -> Tensor:
    """This rank's even share along `dim`, of a tensor that is the same on all ranks."""
    return rescale(scatter(whole, Cut(0, (Part(whole.shape[dim]),)), group, dim), 1, 1 / group.size)


def join_tokens(own: Tensor, length: int, dim: int, group: Group) -> Tensor:
    return all_gather(rescale(own, 1, group.size), Cut(0, (Part(length),)), group, dim)


def share_with_tokens(same: Tensor, group: Group) -> Tensor:
    """For a tensor that goes whole into each rank's work on its own tokens."""
    return rescale(copy_to_group(same, group), 1, 1 / group.size) if _is_differentiated(same) else same


def sum_over_tokens(term: Tensor, group: Group) -> Tensor:
    return all_reduce(rescale(term, 1, group.size), group)


def starts_from_whole(node: Any) -> bool:
    """Whether this node of a graph leads from a value that is the same on all ranks to this rank's own work."""
    return function_of(node) in (_Scatter, _CopyToGroup)
