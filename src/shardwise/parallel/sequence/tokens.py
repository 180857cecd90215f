"""Hidden states of which each rank has only its own tokens, on their way from one block to the next.

They report the whole shape, and turn into the whole tensor for any other use. So the model's own code between its
blocks need not know.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shardwise.comm import Group
from shardwise.comm.functional import join_tokens, rescale, scatter, split_tokens
from shardwise.layout import Cut, Part
from shardwise.nn.placeholder import needs_no_values
from shardwise.torch_internals import (
    make_subclass,
    plain_subclasses,
    swap_contents,
    torch_dispatch_off,
    tree_leaves,
    tree_map_only,
)


class _StandIn(torch.autograd.Function):
    """One NaN in the whole shape. A gradient that is sent to it still finds its way."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, length: int, group: Group) -> Tensor:
        ctx.length, ctx.group = length, group
        return make_subclass(SplitTokens, own.new_full((), torch.nan).expand(len(own), length, *own.shape[2:]))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return rescale(scatter(grad, Cut(0, (Part(ctx.length),)), ctx.group, 1), ctx.group.size, 1), None, None


class SplitTokens(Tensor):
    own: Tensor
    group: Group

    @classmethod
    def of(cls, own: Tensor, length: int, group: Group) -> SplitTokens:
        tokens = _StandIn.apply(own, length, group)
        tokens.own, tokens.group = own, group
        return tokens

    def joined(self) -> Tensor:
        return join_tokens(self.own, self.shape[1], 1, self.group)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For what gets past `__torch_function__`. Autograd has seen it."""
        with torch.no_grad():
            args, kwargs = tree_map_only(SplitTokens, SplitTokens.joined, (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if needs_no_values(func):
            with plain_subclasses(), torch_dispatch_off():
                return func(*args, **(kwargs or {}))
        if not make_whole((args, kwargs)):
            raise TypeError(f"Cannot find the hidden states among the arguments of {func}. Pass their clone().")
        return func(*args, **(kwargs or {}))


def make_whole(tree: Any) -> bool:
    """In place. Returns whether there was anything to do."""
    found = {id(leaf): leaf for leaf in tree_leaves(tree) if isinstance(leaf, SplitTokens)}
    for tokens in found.values():
        with torch.inference_mode(tokens.is_inference()), torch.set_grad_enabled(tokens.requires_grad):
            whole = tokens.joined()
        del tokens.own, tokens.group
        tokens.__class__ = Tensor  # type: ignore[assignment]
        swap_contents(tokens, whole)
    return bool(found)


def own_tokens(hidden: Tensor, group: Group) -> Tensor:
    return hidden.own if isinstance(hidden, SplitTokens) else split_tokens(hidden, 1, group)


def in_graph(tensor: Tensor) -> Tensor:
    """The tensor through which its gradient goes."""
    return tensor.own if isinstance(tensor, SplitTokens) else tensor
