"""The grouped product of experts that stay packed while an adapter trains (QLoRA)."""

from typing import Any

import torch
from torch import Tensor

from shardwise.formats import Format
from shardwise.nn.packed_base import Packing, in_floats
from shardwise.parallel.experts.grouped import grouped_linear


def packed_grouped_linear(rows: Tensor, packed: Tensor, counts: list[int], packing: Packing) -> Tensor:
    """`grouped_linear`. It unpacks a few experts at a time and only those that get rows, in each pass anew."""
    if torch.is_autocast_enabled(kind := rows.device.type):
        rows = rows.to(torch.get_autocast_dtype(kind))
    return _PackedProduct.apply(rows, packed, counts, packing)


class _PackedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, packed: Tensor, counts: list[int], packing: Packing) -> Tensor:
        ctx.save_for_backward(packed)
        ctx.counts, ctx.packing = counts, packing
        return _product(rows, packed, counts, packing, backward=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _product(grad, ctx.saved_tensors[0], ctx.counts, ctx.packing, backward=True), None, None, None


def _product(rows: Tensor, packed: Tensor, counts: list[int], packing: Packing, backward: bool) -> Tensor:
    chosen, row = [expert for expert, count in enumerate(counts) if count], 0
    result = rows.new_empty(len(rows), packing.inputs if backward else packed.shape[1])
    for start, stop in packing.runs(0, len(chosen)):
        own = [counts[expert] for expert in chosen[start:stop]]
        matrices = _unpacked(packed, chosen[start:stop], packing.format.bits, packing.inputs, rows.dtype)
        result[row : row + sum(own)] = grouped_linear(rows[row : row + sum(own)], matrices, own, transposed=backward)
        row += sum(own)
    return result


@torch.library.custom_op("shardwise::unpacked_experts", mutates_args=())
def _unpacked(packed: Tensor, experts: list[int], bits: int, inputs: int, dtype: torch.dtype) -> Tensor:
    """One operator, so that a dry run need not go through its steps."""
    return in_floats(torch.stack([packed[expert] for expert in experts]), Format(bits), inputs, dtype)


_unpacked.register_fake(
    lambda packed, experts, _, inputs, dtype: packed.new_empty(len(experts), packed.shape[1], inputs, dtype=dtype)
)
