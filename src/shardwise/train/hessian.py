"""Hessian-vector products at stage 3, from shards to shards, with only a few units whole at any time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, Node
from torch.nn.attention import SDPBackend, sdpa_kernel

from shardwise.comm.transport import Reduce
from shardwise.errors import UsageError
from shardwise.kernels import wide_dtype
from shardwise.train.sharding import Sharding
from shardwise.train.slots import Slot
from shardwise.train.whole import assemble

_VIEWS_AND_CASTS = frozenset(
    f"{name}Backward0"
    for name in (
        *("T", "Transpose", "Permute", "View", "UnsafeView", "ReshapeAlias", "Alias"),
        *("Select", "Slice", "Squeeze", "Unsqueeze", "Expand", "ToCopy"),
    )
)


class _Gather(torch.autograd.Function):
    """From the ranks' shards to the whole tensor. `ready` holds the result, if it was gathered beforehand."""

    @staticmethod
    def forward(ctx: Any, shard: torch.Tensor, sharding: Sharding, slot: Slot, ready: list[torch.Tensor]) -> Any:
        ctx.sharding, ctx.gathered_slot = sharding, slot
        ctx.set_materialize_grads(False)
        return ready[0].detach() if ready else assemble(sharding, slot, shard.to(slot.dtype))

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> Any:
        return None if grad is None else _ReduceScatter.apply(grad, ctx.sharding, ctx.gathered_slot), None, None, None


class _ReduceScatter(torch.autograd.Function):
    """From each rank's whole tensor to the shards of their sum."""

    @staticmethod
    def forward(ctx: Any, whole: torch.Tensor, sharding: Sharding, slot: Slot) -> torch.Tensor:
        ctx.sharding, ctx.slot = sharding, slot
        shard = whole.new_empty(slot.kept_shape, dtype=wide_dtype(slot.dtype))
        sharding.mesh.sync(f"the second derivative of {slot.name}")
        item = Reduce(whole.contiguous(), shard, slot.chunk, slot.numel, slot.dtype)
        sharding.mesh.data.reduce_scatter([item], 1.0).wait()
        return shard

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return _Gather.apply(grad, ctx.sharding, ctx.slot, []), None, None


def hessian_vector_product(
    sharding: Sharding, compute_loss: Callable[[], torch.Tensor], vector: Mapping[Slot, torch.Tensor]
) -> dict[Slot, torch.Tensor]:
    """Collective. The product for the mean of the ranks' losses, over the weights for which `vector` has a shard."""
    stage3 = sharding.stage3
    if stage3 is None:
        raise UsageError("Below stage 3 the weights are whole: use torch.autograd.grad with create_graph=True.")
    leaves = {slot: slot.precise.detach().to(wide_dtype(slot.dtype)).requires_grad_() for slot in vector}
    product = {slot: torch.zeros_like(leaf) for slot, leaf in leaves.items()}

    def attach(slot: Slot, whole: torch.Tensor) -> torch.Tensor:
        return _Gather.apply(leaves[slot], sharding, slot, [whole]) if slot in leaves else whole.detach()

    def add_to_product(outputs: Any, slots: list[Slot], grads: Any, retain_graph: bool) -> None:
        inputs = [leaves[slot] for slot in slots]
        terms = torch.autograd.grad(outputs, inputs, grads, retain_graph=retain_graph, allow_unused=True)
        for slot, term in zip(slots, terms, strict=True):
            if term is not None:
                product[slot] += term

    usual_attach, stage3.attach = stage3.attach, attach
    try:
        # Fused attention has no second derivative. The first backward pass saves weights too, hence `saving` here.
        with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH), stage3.saving():
            loss = compute_loss() / sharding.mesh.data_size
            grads = torch.autograd.grad(loss, list(leaves.values()), create_graph=True, allow_unused=True)
            curved = {s: grad for s, grad in zip(leaves, grads, strict=True) if grad is not None and grad.requires_grad}
            _divert_weight_terms(
                [grad.grad_fn for grad in curved.values() if grad.grad_fn is not None],
                lambda edge, slot, term: add_to_product([edge], [slot], [term], retain_graph=True),
            )
            if curved:
                add_to_product(list(curved.values()), list(leaves), [vector[s] for s in curved], retain_graph=False)
    finally:
        stage3.attach = usual_attach
    return product


def _divert_weight_terms(roots: list[Node], reduce: Callable[[GradientEdge, Slot, torch.Tensor], None]) -> None:
    """Reduces each term of a weight's derivative as it appears.

    A weight gets one term from the first backward pass's graph and, much later, one from the forward pass's.
    Autograd would hold the first until the second comes, for all weights at once: a whole model.
    """

    def divert(edges: dict[int, tuple[GradientEdge, Slot]], terms: Any, _: Any) -> Any:
        for index, (edge, slot) in edges.items():
            if terms[index] is not None:
                reduce(edge, slot, terms[index])
        return tuple(None if index in edges else term for index, term in enumerate(terms))

    seen, pending = set(roots), list(roots)
    while pending:
        node, edges = pending.pop(), {}
        for index, (following, number) in enumerate(node.next_functions):
            if following is None:
                continue
            if (slot := _weight_behind(following)) is not None:
                edges[index] = GradientEdge(following, number), slot
            elif following not in seen:
                seen.add(following)
                pending.append(following)
        if edges:
            node.register_hook(functools.partial(divert, edges))


def _weight_behind(node: Node | None) -> Slot | None:
    while node is not None and node.name() in _VIEWS_AND_CASTS:
        node = node.next_functions[0][0]
    return getattr(node, "gathered_slot", None)
