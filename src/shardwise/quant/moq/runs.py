"""A quantized folder's entry for a grid that `formats.Packed` cannot hold. docs/formats/quantized.md specifies it."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from shardwise.formats import BLOCK, row_blocks
from shardwise.layout import Box
from shardwise.quant.moq.grid import HALF_STEP_BITS
from shardwise.quant.moq.groups import Groups, ShardGroups
from shardwise.storage import TensorSpec

_KEYS = {"bits", "symmetric", "shape", "line", "group_size", "transposed"}


class Runs(NamedTuple):
    """A tensor of two or more dimensions, with codes of 1 to 16 bits."""

    groups: Groups
    bits: int
    symmetric: bool

    def specs(self, name: str) -> dict[str, TensorSpec]:
        count, halves = (self.groups.count,), self.bits <= HALF_STEP_BITS
        parts = {
            "codes": TensorSpec((-(-math.prod(self.groups.shape) * self.bits // 8),), torch.uint8),
            "scales": TensorSpec(count, torch.float16 if halves else torch.float32),
        }
        if not self.symmetric:
            parts["zeros"] = TensorSpec(count, torch.int32)
        return {f"{name}.{part}": spec for part, spec in parts.items()}

    def to_json(self) -> dict[str, Any]:
        groups = self.groups
        grouping = {"line": groups.line, "group_size": groups.size, "transposed": groups.transposed}
        return {"bits": self.bits, "symmetric": self.symmetric, "shape": list(groups.shape), **grouping}

    @staticmethod
    def from_json(content: Any) -> Runs:
        if content.keys() != _KEYS:
            raise ValueError(f"it has the keys {sorted(content)}")
        bits, shape, line, size = content["bits"], tuple(content["shape"]), content["line"], content["group_size"]
        symmetric, transposed = content["symmetric"], content["transposed"]
        if not all(type(number) is int and 0 < number < 2**62 for number in (bits, line, size, *shape)):
            raise ValueError("bits, line, group_size and shape are not all positive whole numbers")
        if type(symmetric) is not bool or type(transposed) is not bool:
            raise ValueError("symmetric and transposed are not both true or false")
        if bits > 16 or (bits == 1 and not symmetric):
            raise ValueError(f"there is no such grid of {bits} bits")
        if not 2 <= len(shape) <= (2 if transposed else 64) or math.prod(shape) % line or size > line:
            raise ValueError(f"the groups do not fit the shape {list(shape)}")
        return Runs(Groups(shape, line, size, transposed), bits, symmetric)

    def read_into(self, parts: list[Tensor], box: Box, out: Tensor) -> None:
        """`parts` are the tensors of `specs`."""
        if not box.numel:
            return
        stream, scales, *zeros = parts
        whole, row = Box.whole(self.groups.shape), math.prod(self.groups.shape[1:])
        for start, stop in row_blocks(box.shape[0], row, stream.device):
            rows = whole.along(0, box.start[0] + start, box.start[0] + stop)
            values = _unpack(stream, self.bits, rows.start[0] * row, rows.numel).view(rows.shape)
            if self.bits == 1:
                values *= 2
            share = ShardGroups.of_box(self.groups, rows)
            for patch in share.patches(stream.device):
                zero = zeros[0][share.span][patch.groups] if zeros else 1 << self.bits - 1
                patch.view(values).sub_(zero).mul_(scales[share.span][patch.groups])
            out[start:stop].copy_(values[:, *box.slices[1:]])


def pack_stream(codes: Tensor, bits: int) -> Tensor:
    """Codes on the host as one stream of bits, the least significant first."""
    chunks = []
    for block in codes.reshape(-1).split(BLOCK):
        pairs = block.numpy().astype("<u2").view(numpy.uint8).reshape(-1, 2)
        digits = numpy.unpackbits(pairs, axis=1, count=bits, bitorder="little")
        chunks.append(torch.from_numpy(numpy.packbits(digits, bitorder="little")))
    return torch.cat(chunks)


def _unpack(stream: Tensor, bits: int, first: int, count: int) -> Tensor:
    start, skipped = divmod(first * bits, 8)
    digits = numpy.unpackbits(stream[start : -(-(first + count) * bits // 8)].numpy(), bitorder="little")
    powers = 2.0 ** numpy.arange(bits, dtype=numpy.float32)
    return torch.from_numpy(digits[skipped : skipped + count * bits].reshape(count, bits) @ powers).float()
