"""Checks all that the native decoder's pointers rely on."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor

from shardwise.kernels.decoder.network import Block, Linear, Network, Norm


def misfit(network: Network) -> str | None:
    """A clause about the first part whose size does not suit the others."""
    return next((f"the sizes of its {part} do not fit together" for part, fits in _parts(network) if not fits), None)


def _parts(network: Network) -> Iterator[tuple[str, bool]]:
    hidden, heads, embedding, rotary = network.hidden_size, network.heads, network.embedding, network.rotary
    yield "embedding", hidden > 0 and _update_fits(embedding, embedding.outputs, hidden)
    whole = (embedding, network.positions, network.head, *(each for b in network.blocks for each in (*b.qkv, *b.up)))
    yield "layers", all(linear is None or linear.own is None for linear in whole)
    yield "embedding", len(network.own_tokens or ()) <= embedding.outputs
    if network.positions is not None:
        yield "positions", network.positions.inputs == hidden and network.first_position >= 0
    if rotary is not None:
        yield "rotary positions", rotary.frequencies.dim() == 1 and 2 * len(rotary.frequencies) <= heads.size
    queries, keys = len(heads.queries), len(heads.keys)
    yield "heads", heads.size > 0 and keys == len(heads.values) and len(heads.slopes) in (0, queries)
    yield "heads", (0 < keys <= queries and queries % keys == 0) or queries == keys == 0
    yield "blocks", bool(network.blocks)
    for block in network.blocks:
        yield from _block_parts(block, network)
    yield "norms", _norm_fits(network.embedding_norm, hidden) and _norm_fits(network.final_norm, hidden)
    yield "output layer", _fits(network.head, hidden) and 0 <= network.logits <= network.head.outputs


def _block_parts(block: Block, network: Network) -> Iterator[tuple[str, bool]]:
    hidden, heads = network.hidden_size, network.heads
    last_start = sum(linear.outputs for linear in block.qkv) - heads.size
    yield "norms", _norm_fits(block.attention_norm, hidden) and _norm_fits(block.mlp_norm, hidden)
    yield "head norms", _norm_fits(block.query_norm, heads.size) and _norm_fits(block.key_norm, heads.size)
    yield "attention", 1 <= len(block.qkv) <= 3 and all(_fits(linear, hidden) for linear in block.qkv)
    yield "attention", all(0 <= start <= last_start for start in (*heads.queries, *heads.keys, *heads.values))
    yield "attention", _fits(block.output, len(heads.queries) * heads.size) and block.output.outputs == hidden
    yield "window", block.window is None or (type(block.window) is int and 0 < block.window < 2**62)
    yield "MLP", 1 <= len(block.up) <= 2 and all(_fits(linear, hidden) for linear in block.up)
    yield "MLP", sum(linear.outputs for linear in block.up) == block.down.inputs * (1 + block.gated)
    yield "MLP", _fits(block.down, block.down.inputs) and block.down.outputs == hidden
    yield "share on the first rank", not network.leads or (block.output.inputs > 0 and block.down.inputs > 0)


def _fits(linear: Linear, inputs: int) -> bool:
    outputs = linear.outputs
    if not all(0 <= start <= stop <= linear.weight.shape[1] for start, stop in linear.own or ()):
        return False
    return linear.inputs == inputs and _has_size(linear.bias, outputs) and _update_fits(linear, inputs, outputs)


def _update_fits(linear: Linear, inputs: int, outputs: int) -> bool:
    if linear.update is None:
        return True
    down, up, _ = linear.update
    return down.dim() == 2 and down.shape[1] == inputs and up.shape == (outputs, len(down))


def _norm_fits(norm: Norm | None, size: int) -> bool:
    return norm is None or (_has_size(norm.weight, size) and _has_size(norm.bias, size))


def _has_size(vector: Tensor | None, size: int) -> bool:
    return vector is None or vector.shape == (size,)
