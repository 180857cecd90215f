"""Frozen linear layers whose weight stays packed while an adapter trains over them (QLoRA).

Such a weight is one uint8 matrix: each row has its codes and then its scales. So ZeRO shards and gathers it, and a
tensor-parallel rank cuts it, like any other.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.errors import ConfigError
from shardwise.formats import Format, Packed, dequantize
from shardwise.kernels.rounding import quantize
from shardwise.layout import Cut, Shape
from shardwise.nn.parallel_layers import ColumnParallel, RowParallel, become
from shardwise.policy.tree import Tree, is_peft, matrix_of
from shardwise.torch_internals import parameters_of

_MARK = "_shardwise_packing"


@dataclass(frozen=True)
class Packing:
    """How one weight is packed. `shape` and `dtype` are those that it has in the plain model."""

    format: Format
    shape: Shape
    dtype: torch.dtype
    transposed: bool

    @property
    def inputs(self) -> int:
        return self.shape[not self.transposed]

    @property
    def packed_shape(self) -> Shape:
        return self.shape[self.transposed], self.format.row_bytes(self.inputs) + 2 * self.format.groups(self.inputs)

    def packed_cut(self, name: str, cut: Cut | None) -> Cut | None:
        if cut is None or cut.dim == self.transposed:
            return cut and replace(cut, dim=0)
        size, format = self.format.group_size, self.format
        if any(part.unit % size for part in cut.parts):
            raise ConfigError(
                f"Tensor parallelism would cut {name} inside its groups of {size} packed weights, as its heads or its "
                "width are no multiple of that. Use ZeRO alone, or a base in floats."
            )
        widths = (format.row_bytes, lambda count: 2 * format.groups(count))
        return Cut(1, tuple(replace(p, size=width(p.size), unit=width(p.unit)) for width in widths for p in cut.parts))

    def pack(self, rows: Tensor) -> Tensor:
        """`rows` is [outputs, inputs]."""
        packed = quantize(rows, self.format)
        return torch.cat([packed.codes, packed.scales.view(torch.uint8)], 1)

    def unpack(self, rows: Tensor) -> Tensor:
        weight = _in_floats(rows, self.format, self.inputs, self.dtype)
        return weight.T.contiguous() if self.transposed else weight


def packing_of(param: Tensor) -> Packing | None:
    return vars(param).get(_MARK)


def mark_packed(model: nn.Module, blocks: Iterable[nn.Module], format: Format) -> int:
    """Chooses the blocks' frozen linear layers, on meta, for `initialize` to pack. Returns their number."""
    tree, count = Tree(model), 0
    for layer in (layer for block in blocks for layer in block.modules() if not is_peft(layer)):
        if (matrix := matrix_of(layer)) is not None:
            weight: Any = layer.weight
            if not weight.requires_grad and len(tree.holders(weight)) == 1:
                vars(weight)[_MARK] = Packing(format, tuple(weight.shape), weight.dtype, matrix.transposed)
                count += 1
    return count


def install_packed(model: nn.Module) -> None:
    """Once the marked weights hold their packed values, and after any split."""
    for layer in model.modules():
        weight = dict(parameters_of(layer).items()).get("weight")  # a script module's is no dictionary
        if weight is not None and (packing := packing_of(weight)) is not None:
            is_split = isinstance(layer, ColumnParallel | RowParallel)
            become(layer, PackedSplit if is_split else PackedWhole, format=packing.format)


def _in_floats(rows: Tensor, format: Format, inputs: int, dtype: torch.dtype) -> Tensor:
    if not rows.numel():  # a tensor-parallel rank with no head
        return rows.new_zeros(len(rows), inputs, dtype=dtype)
    split = format.row_bytes(inputs)
    return dequantize(Packed(format, inputs, rows[:, :split], rows[:, split:].view(torch.float16)), dtype)


class _PackedProduct(torch.autograd.Function):
    """Unpacks the weight for the forward pass, and again for the backward pass."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, rows: Tensor, format: Format, unpack: Callable[..., Tensor]) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.format, ctx.unpack, ctx.inputs = format, unpack, input.shape[-1]
        # Not a view, or the model could not change it in place.
        return nn.functional.linear(input, unpack(rows, format, ctx.inputs, input.dtype)).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return grad @ ctx.unpack(ctx.saved_tensors[0], ctx.format, ctx.inputs, grad.dtype), None, None, None


class PackedSplit(nn.Module):
    """Goes over a tensor-parallel layer."""

    format: Format
    unpack = staticmethod(_in_floats)  # a dry run has a quicker one

    def product(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        output = _PackedProduct.apply(input, weight, self.format, self.unpack)
        return output if bias is None else output + bias.to(output.dtype)


class PackedWhole(PackedSplit):
    weight: Tensor
    bias: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        return self.product(input, self.weight, self.bias)
