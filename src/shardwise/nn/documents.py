"""Causal attention within each document of a packed row, in memory that is linear in the row's length."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from shardwise.torch_internals import cpu_attention, cpu_attention_backward, varlen_operator

TILE = 512  # queries that a sliding window takes at a time
_LARGEST_HEAD = 256  # of FlashAttention


def has_kernel(query: Tensor, value: Tensor) -> bool:
    size = query.shape[-1]
    if size != value.shape[-1]:
        return False
    if query.device.type != "cuda":
        return query.device.type == "cpu"
    is_half = query.dtype in (torch.float16, torch.bfloat16)
    return (
        is_half and size % 8 == 0 and size <= _LARGEST_HEAD and torch.cuda.get_device_capability(query.device)[0] >= 8
    )


def document_attention(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, window: int | None, scale: float | None
) -> Tensor:
    """The tensors are [rows, heads, length, size]. A query sees the last `window` keys, its own included.

    `bounds` has the place of each document's first token in the rows laid end to end, and then their whole length.
    """
    rows, _, length, _ = query.shape
    query, key, value = (each.transpose(1, 2).flatten(0, 1) for each in (query, key, value))
    if query.is_cpu:
        output = _attend(query, key, value, bounds, window or 0, scale)[0]
    else:
        from torch.nn.attention.varlen import varlen_attn

        reach = (-1 if window is None else window - 1, 0)
        output = varlen_attn(query, key, value, bounds, bounds, length, length, scale=scale, window_size=reach)
    return output.unflatten(0, (rows, length)).transpose(1, 2)


def _tiles(bounds: Tensor, window: int, dtype: torch.dtype) -> Iterator[tuple[slice, slice, Tensor | None]]:
    """The queries of each call, its keys, and its mask if that is more than causal."""
    band = None
    for start, stop in itertools.pairwise(bounds.tolist()):
        unlimited = min(stop, start + window) if window else stop
        yield slice(start, unlimited), slice(start, unlimited), None
        for first in range(unlimited, stop, TILE):
            if band is None:
                seen = torch.ones(TILE, TILE + window - 1, dtype=torch.bool).triu_().tril_(window - 1)
                band = torch.zeros(seen.shape, dtype=dtype).masked_fill_(~seen, -torch.inf)
            end = min(stop, first + TILE)
            yield slice(first, end), slice(first - window + 1, end), band[: end - first, : end - first + window - 1]


def _by_head(tokens: Tensor, part: slice) -> Tensor:
    return tokens[None, part].transpose(1, 2)


@torch.library.custom_op("shardwise::document_attention", mutates_args=())
def _attend(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, window: int, scale: float | None
) -> tuple[Tensor, Tensor]:
    """On [tokens, heads, size]. One operator, so that compiled code does not depend on the number of documents."""
    output, sums = _outputs(query)
    for queries, keys, mask in _tiles(bounds, window, query.dtype):
        operands = _by_head(query, queries), _by_head(key, keys), _by_head(value, keys)
        results = cpu_attention(*operands, 0.0, mask is None, attn_mask=mask, scale=scale)
        for whole, part in zip((output, sums), results, strict=True):
            _by_head(whole, queries).copy_(part)
    return output, sums


@torch.library.custom_op("shardwise::document_attention_backward", mutates_args=())
def _attend_backward(
    grad: Tensor, saved: list[Tensor], bounds: Tensor, window: int, scale: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    grads = [each.new_zeros(each.shape) for each in saved[:3]]
    for queries, keys, mask in _tiles(bounds, window, grad.dtype):
        parts = queries, keys, keys, queries, queries
        operands = _by_head(grad, queries), *map(_by_head, saved, parts)
        results = cpu_attention_backward(*operands, 0.0, mask is None, attn_mask=mask, scale=scale)
        for whole, part, result in zip(grads, parts, results, strict=False):
            _by_head(whole, part).add_(result)
    return grads[0], grads[1], grads[2]


def _outputs(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(query.dtype, torch.float32)
    return query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=wide)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output, inputs[3])
    ctx.options = inputs[4:]
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    *saved, bounds = ctx.saved_tensors
    return *_attend_backward(grad.contiguous(), saved, bounds, *ctx.options), None, None, None


_attend.register_fake(_outputs)
_attend.register_autograd(_backward, setup_context=_save)
_attend_backward.register_fake(lambda grad, saved, *_: tuple(each.new_empty(each.shape) for each in saved[:3]))


def attention_operators() -> tuple[Any, Any]:
    """What `document_attention` comes down to, on a CPU and on a GPU."""
    return torch.ops.shardwise.document_attention.default, varlen_operator()
