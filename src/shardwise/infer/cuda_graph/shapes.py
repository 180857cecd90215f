"""Reads from a model's policy whether its step can be captured, and the shapes of its cache."""

from typing import Any, NamedTuple

import torch

from shardwise.infer.decoding import FIXED_ROTARY, Declined, read_stack
from shardwise.policy import Policy, Rotary
from shardwise.policy.tree import Tree


class StepShapes(NamedTuple):
    layers: int
    kv_heads: int
    head_size: int
    window: int | None
    vocabulary: int
    context: int | None
    dtype: torch.dtype
    device: torch.device


def read_shapes(model: Any, policy: Policy | None) -> StepShapes:
    stack, policies = read_stack(tree := Tree(model), policy)
    if len({tensor.device for tensor in (*model.parameters(), *model.buffers())}) != 1:
        raise Declined("it does not lie on one device")
    kinds = set(map(_attention_of, policies))
    if len(kinds) != 1:
        raise Declined("its layers differ in their heads or windows")
    kv_heads, head_size, window = kinds.pop()
    config = tree.config(stack.blocks[0])
    _check_attention(model, config, window)
    is_learned = any(each.attention.positions == "learned" for each in policies)
    embedding = model.get_input_embeddings().weight
    return StepShapes(
        layers=len(policies),
        kv_heads=kv_heads,
        head_size=head_size,
        window=window,
        vocabulary=embedding.shape[0],
        context=config.max_position_embeddings if is_learned else None,
        dtype=embedding.dtype,
        device=embedding.device,
    )


def _attention_of(policy: Any) -> tuple[int, int, int | None]:
    attention = policy.attention
    if attention is None or not attention.causal or policy.cross_attention is not None:
        raise Declined("its policy does not say that it is a causal decoder")
    positions = attention.positions
    kind = positions.variant if isinstance(positions, Rotary) else positions
    if kind not in (*FIXED_ROTARY, "learned", "none"):
        raise Declined(f"its positions are of the kind {kind!r}")
    return attention.kv_heads, attention.head_size, attention.window


def _check_attention(model: Any, config: Any, window: int | None) -> None:
    """The step brings its own mask, which must be all that decides what a token sees."""
    if not getattr(model, "_supports_attention_backend", False):
        raise Declined("it does not use transformers' shared attention functions")
    if config._attn_implementation not in ("sdpa", "eager"):
        raise Declined(f"its attention is {config._attn_implementation!r}, not 'sdpa' or 'eager'")
    own = getattr(config, "sliding_window", None) or None
    masks = {"full_attention": None, "sliding_attention": own}
    windows = {masks.get(kind, kind) for kind in getattr(config, "layer_types", None) or ["sliding_attention"]}
    if windows != {window} or getattr(config, "attention_chunk_size", None):
        raise Declined("its config limits attention in a way that its policy does not describe")
