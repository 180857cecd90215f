"""Matrix products in which each group of rows has a matrix of its own. Each is one operator, to any derivative."""

import itertools
from typing import Any

import torch
from torch import Tensor

from shardwise.nn.quantized_weight import QuantizedWeight


def grouped_linear(rows: Tensor, weights: Tensor, counts: list[int], transposed: bool = False) -> Tensor:
    """The first `counts[0]` rows go through `weights[0]`, and so on. A weight is [out, in] unless `transposed`."""
    if isinstance(weights, QuantizedWeight) and not rows.requires_grad:
        return weights.matrix.multiply_grouped(rows, counts)
    if torch.is_autocast_enabled(kind := rows.device.type):
        rows, weights = rows.to(torch.get_autocast_dtype(kind)), weights.to(torch.get_autocast_dtype(kind))
    return _product(rows.to(weights.dtype), weights, counts, transposed)


def has_kernel(*operands: Tensor) -> bool:
    """Torch's own, in one launch."""
    first = operands[0]
    if not first.is_cuda or first.dtype != torch.bfloat16 or torch.cuda.get_device_capability(first.device)[0] < 9:
        return False
    return len(first) > 0 and not any(size % 8 for each in operands for size in each.shape[1:])


def _ends(counts: list[int], device: torch.device) -> Tensor:
    return torch.tensor(list(itertools.accumulate(counts)), dtype=torch.int32).to(device, non_blocking=True)


@torch.library.custom_op("shardwise::grouped_product", mutates_args=())
def _product(rows: Tensor, weights: Tensor, counts: list[int], transposed: bool) -> Tensor:
    matrices = weights if transposed else weights.mT
    if has_kernel(rows, weights):
        return torch.nn.functional.grouped_mm(rows.contiguous(), matrices, offs=_ends(counts, rows.device))
    result = rows.new_empty(len(rows), matrices.shape[2])
    for part, matrix, out in zip(rows.split(counts), matrices, result.split(counts), strict=True):
        if len(part):
            torch.mm(part, matrix, out=out)
    return result


@torch.library.custom_op("shardwise::grouped_outer_product", mutates_args=())
def _outer(left: Tensor, right: Tensor, counts: list[int]) -> Tensor:
    """For each group, the sum of its rows' outer products."""
    if has_kernel(left, right):
        ends = _ends(counts, left.device)
        result = torch.nn.functional.grouped_mm(left.contiguous().T, right.contiguous(), offs=ends).contiguous()
    else:
        result = left.new_empty(len(counts), left.shape[1], right.shape[1])
        for lefts, rights, out in zip(left.split(counts), right.split(counts), result, strict=True):
            if len(lefts):
                torch.mm(lefts.T, rights, out=out)
    for group in (group for group, count in enumerate(counts) if not count):
        result[group].zero_()
    return result


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    first, second = ctx.needs_input_grad[:2]  # each one's gradient takes the other
    ctx.save_for_backward(inputs[0] if second else None, inputs[1] if first else None)
    ctx.options = inputs[2:]


def _product_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (rows, weights), (counts, transposed) = ctx.saved_tensors, ctx.options
    of_rows = None if weights is None else _product(grad, weights, counts, not transposed)
    of_weights = None if rows is None else _outer(*((rows, grad) if transposed else (grad, rows)), counts)
    return of_rows, of_weights, None, None


def _outer_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (left, right), (counts,) = ctx.saved_tensors, ctx.options
    of_left = None if right is None else _product(right, grad, counts, False)
    return of_left, None if left is None else _product(left, grad, counts, True), None


_product.register_fake(lambda rows, weights, _, transposed: rows.new_empty(len(rows), weights.shape[1 + transposed]))
_outer.register_fake(lambda left, right, counts: left.new_empty(len(counts), left.shape[1], right.shape[1]))
_product.register_autograd(_product_backward, setup_context=_save)
_outer.register_autograd(_outer_backward, setup_context=_save)
PRODUCT, OUTER_PRODUCT = torch.ops.shardwise.grouped_product.default, torch.ops.shardwise.grouped_outer_product.default
