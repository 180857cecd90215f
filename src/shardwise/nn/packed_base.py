"""Frozen linear layers and experts whose weights stay packed while an adapter trains over them (QLoRA).

Such a weight is one uint8 matrix: each row has its codes and then its scales. So ZeRO shards and gathers it, and a
tensor-parallel rank cuts it, like any other. Stacked experts have one such matrix each.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.errors import ConfigError
from shardwise.formats import Format, Packed, as_matrix
from shardwise.kernels.rounding import dequantize, quantize
from shardwise.layout import Cut, Shape
from shardwise.nn.parallel_layers import ColumnParallel, RowParallel, become
from shardwise.policy.stacks import routers_of, stacks_of
from shardwise.policy.tree import Tree, is_peft, matrix_of
from shardwise.torch_internals import parameters_of

_MARK = "_shardwise_packing"
_AT_ONCE = 1 << 24  # values of stacked experts that are in floats at a time


@dataclass(frozen=True)
class Packing:
    """How one weight is packed. `shape` and `dtype` are those that it has in the plain model."""

    format: Format
    shape: Shape
    dtype: torch.dtype
    transposed: bool

    @property
    def inputs(self) -> int:
        return self.shape[-1 - self.transposed]

    @property
    def is_stack(self) -> bool:
        return len(self.shape) == 3

    @property
    def leading_dim(self) -> int:
        """The plain weight's dimension that is the packed one's first."""
        return 0 if self.is_stack else int(self.transposed)

    def runs(self, start: int, stop: int) -> list[tuple[int, int]]:
        """Cuts a range of that dimension into what is worth holding in floats at a time."""
        step = max(1, _AT_ONCE // math.prod(self.shape[1:]) if self.is_stack else stop - start)
        return [(first, min(stop, first + step)) for first in range(start, stop, step)]

    @property
    def packed_shape(self) -> Shape:
        width = self.format.row_bytes(self.inputs) + 2 * self.format.groups(self.inputs)
        return *self.shape[:-2], self.shape[self.transposed - 2], width

    def packed_cut(self, name: str, cut: Cut | None) -> Cut | None:
        if cut is None or cut.dim == self.leading_dim:
            return cut and replace(cut, dim=0)
        size, format = self.format.group_size, self.format
        if any(part.unit % size for part in cut.parts):
            raise ConfigError(
                f"Tensor parallelism would cut {name} inside its groups of {size} packed weights, as its heads or its "
                "width are no multiple of that. Use ZeRO alone, or a base in floats."
            )
        widths = (format.row_bytes, lambda count: 2 * format.groups(count))
        return Cut(1, tuple(replace(p, size=width(p.size), unit=width(p.unit)) for width in widths for p in cut.parts))

    def pack(self, floats: Tensor) -> Tensor:
        """Of a range of the plain weight's `leading_dim`."""
        packed = quantize(as_matrix(floats, self.transposed), self.format)
        rows = torch.cat([packed.codes, packed.scales.view(torch.uint8)], 1)
        return rows.unflatten(0, (len(floats), -1)) if self.is_stack else rows

    def unpack(self, rows: Tensor) -> Tensor:
        weight = in_floats(rows, self.format, self.inputs, self.dtype)
        return weight.mT.contiguous() if self.transposed else weight


def packing_of(param: Tensor) -> Packing | None:
    return vars(param).get(_MARK)


def mark_packed(model: nn.Module, blocks: Iterable[nn.Module], format: Format, experts: bool = True) -> int:
    """Chooses the blocks' frozen matrices, on meta, for `initialize` to pack. Returns their number.

    With `experts`, stacked ones are among them, and routers are not.
    """
    tree, count, exact = Tree(model), 0, routers_of(model) if experts else set()
    for layer in (layer for block in blocks for layer in block.modules() if not is_peft(layer) and layer not in exact):
        matrix = matrix_of(layer)
        matrices = {"weight": matrix.transposed} if matrix is not None else stacks_of(layer) if experts else {}
        for name, transposed in matrices.items():
            weight = getattr(layer, name)
            if not weight.requires_grad and len(tree.holders(weight)) == 1:
                vars(weight)[_MARK] = Packing(format, tuple(weight.shape), weight.dtype, transposed)
                count += 1
    return count


def install_packed(model: nn.Module) -> None:
    """Once the marked weights hold their packed values, and after any split."""
    for layer in model.modules():
        weight = dict(parameters_of(layer).items()).get("weight")  # a script module's is no dictionary
        if weight is not None and (packing := packing_of(weight)) is not None:
            is_split = isinstance(layer, ColumnParallel | RowParallel)
            become(layer, PackedSplit if is_split else PackedWhole, format=packing.format)


def in_floats(rows: Tensor, format: Format, inputs: int, dtype: torch.dtype) -> Tensor:
    """[..., outputs, inputs]."""
    shape, split = (*rows.shape[:-1], inputs), format.row_bytes(inputs)
    if not rows.numel():  # a tensor-parallel rank with no head
        return rows.new_zeros(shape, dtype=dtype)
    rows = rows.flatten(0, -2)
    return dequantize(Packed(format, inputs, rows[:, :split], rows[:, split:].view(torch.float16)), dtype).view(shape)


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
    unpack = staticmethod(in_floats)  # a dry run has a quicker one

    def product(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        output = _PackedProduct.apply(input, weight, self.format, self.unpack)
        return output if bias is None else output + bias.to(output.dtype)


class PackedWhole(PackedSplit):
    weight: Tensor
    bias: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        return self.product(input, self.weight, self.bias)
