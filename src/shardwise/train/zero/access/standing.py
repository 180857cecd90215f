"""Makes gathered values stand for their parameter in autograd's graph."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.comm.functional import all_gather, all_reduce, scatter
from shardwise.torch_internals import accumulation_hooks, grad_hooks, plain_subclasses, will_run
from shardwise.train.zero.params import ShardedParam
from shardwise.train.zero.reduce_scatter import has_users

LINK = "_shardwise"  # the attribute by which a stand-in knows its source


class StandFor(torch.autograd.Function):
    """The gradient of a cut weight goes to its cut, unless the script is to see it: then it goes whole."""

    @staticmethod
    def forward(
        ctx: Any, leaf: Tensor, values: list[Tensor], param: nn.Parameter | None, sharded: Any, is_cut: bool
    ) -> Any:
        ctx.set_materialize_grads(False)
        ctx.sharded, ctx.is_cut = sharded, is_cut
        return values[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        # A linear layer's gradient is a view, and autograd adds a tied weight's other gradient to a view out of place.
        grad = grad if grad is None or torch.is_grad_enabled() else grad.detach()
        if grad is None or ctx.sharded is None:
            return grad, None, None, None, None
        sharded = ctx.sharded()
        cut = sharded.layout.cut
        (leaf_node, _), (param_node, _) = ctx.next_functions
        group = sharded.group
        if sharded.is_expert and not ctx.is_cut:  # each rank has used all experts, on a batch of its own
            grad = all_reduce(grad / group.size, group)
        if _is_wanted_whole(sharded, leaf_node, param_node):
            if ctx.is_cut:
                grad = all_gather(grad / group.size if sharded.is_expert else grad, cut, group, cut.dim)
            return None, None, grad, None, None
        if not ctx.is_cut:
            grad = scatter(grad.movedim(cut.dim, -1), cut, group)
            grad = nn.functional.pad(grad, (0, sharded.shape[cut.dim] - grad.shape[-1])).movedim(-1, cut.dim)
            grad = grad * group.size if sharded.is_expert else grad
        return grad, None, None, None, None


def stand_for(sharded: ShardedParam, values: Tensor, is_cut: bool = False) -> Tensor:
    """`values` are the logical tensor, or with `is_cut` this rank's cut. They get the parameter's attributes."""
    with plain_subclasses():
        if not torch.is_grad_enabled() or not sharded.param.requires_grad:
            weight = values.detach()
        elif sharded.layout.cut is None:
            weight = StandFor.apply(sharded.param, [values], None, None, False)
        else:  # the garbage collector cannot see through a graph
            weight = StandFor.apply(sharded.leaf, [values], sharded.param, weakref.ref(sharded), is_cut)
    weight.__dict__.update(item for item in sharded.param.__dict__.items() if item[0] != LINK)
    if weight.grad_fn is None:  # or a parametrization that comes and goes in a call, as PEFT's, leaves a buffer behind
        weight.__dict__["_is_param"] = True
    return weight


def _is_wanted_whole(sharded: ShardedParam, leaf_node: Any, param_node: Any) -> bool:
    if not _will_get_gradient(param_node):
        return False
    with plain_subclasses():
        is_hooked = has_users(grad_hooks(sharded.param)) or has_users(accumulation_hooks(sharded.param))
        is_taken = accumulation_hooks(sharded.leaf) and sharded.param.requires_grad
    return is_hooked or not is_taken or not _will_get_gradient(leaf_node)


def _will_get_gradient(node: Any) -> bool:
    try:
        return will_run(node)
    except RuntimeError:  # torch will not answer for an input of `autograd.grad`
        return True
