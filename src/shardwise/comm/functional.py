"""The tensor-parallel collectives as differentiable functions, in pairs that are each other's derivative.

A value that is the same on all ranks has its whole gradient on each. So where such a value `fork`s into the ranks' own
work its gradients must be added up, and where that work is added up in a `total` the gradient passes unchanged.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise.comm import Group
from shardwise.layout import Cut

AddUp = Callable[[Tensor], None]  # collective; in place, on a contiguous tensor


def _is_differentiated(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


class _Fork(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, same: Tensor, add_up: AddUp) -> Tensor:
        ctx.add_up = add_up
        return same.view_as(same)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Total.apply(grad, ctx.add_up), None


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, term: Tensor, add_up: AddUp) -> Tensor:
        ctx.add_up = add_up
        result = term.clone(memory_format=torch.contiguous_format)
        add_up(result)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return fork(grad, ctx.add_up), None


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, cut: Cut, group: Group) -> Tensor:
        ctx.cut, ctx.group = cut, group
        return group.join(local, cut, -1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return own(grad, ctx.cut, ctx.group), None, None


class _Own(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, cut: Cut, group: Group) -> Tensor:
        ctx.cut, ctx.group = cut, group
        return group.own(whole, cut, -1, padded=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return join(grad, ctx.cut, ctx.group), None, None


@torch.compiler.disable
def fork(same: Tensor, add_up: AddUp) -> Tensor:
    return _Fork.apply(same, add_up) if _is_differentiated(same) else same


@torch.compiler.disable
def total(term: Tensor, add_up: AddUp) -> Tensor:
    """The sum of the ranks' terms. It may overwrite `term`."""
    if _is_differentiated(term):
        return _Total.apply(term, add_up)
    term = term.contiguous()
    add_up(term)
    return term


@torch.compiler.disable
def join(local: Tensor, cut: Cut, group: Group) -> Tensor:
    """All features, from each rank's own, which come without padding."""
    return _Join.apply(local, cut, group)


@torch.compiler.disable
def own(whole: Tensor, cut: Cut, group: Group) -> Tensor:
    """This rank's features of a tensor that is the same on all ranks."""
    return _Own.apply(whole, cut, group)


def starts_from_whole(node: Any) -> bool:
    """Whether this node of a graph leads from a value that is the same on all ranks to this rank's own work."""
    function = getattr(node, "_forward_cls", None)
    return function is _Own or (function is _Fork and getattr(node.add_up, "func", None) is not add_up_copies)


def has_copies(cut: Cut, ranks: int) -> bool:
    """Whether several ranks hold one stretch, as when there are fewer KV heads than ranks."""
    return not all(primary for rank in range(ranks) for _, _, primary in cut.spans(ranks, rank))


def add_up_copies(cut: Cut, group: Group, dim: int, local: Tensor) -> None:
    """Adds up each shared stretch over the ranks that hold it: each saw only the queries of its own rank."""
    places, length, base = [], 0, 0
    for part, (start, offset, size, _) in zip(cut.parts, cut.stretches(group.size, group.rank), strict=True):
        if part.shared:
            places.append((length + start - base, local.narrow(dim, offset, size).movedim(dim, 0)))
            length += part.size
        base += part.size
    sums = local.new_zeros(length, *places[0][1].shape[1:])
    for start, stretch in places:
        sums[start : start + len(stretch)] = stretch
    group.all_reduce(sums)
    for start, stretch in places:
        stretch.copy_(sums[start : start + len(stretch)])
