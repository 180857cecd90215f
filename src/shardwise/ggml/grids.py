"""`value = step * levels[code] - offset`, with a step and an offset for each group of 16 or 32 weights.

They are small whole multiples of two float16 units, which the groups of a block share.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

_CURVE = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class Scales(NamedTuple):
    """In float32. The last dimension is for the step and, if the grid has one, the offset."""

    units: Tensor  # [rows, blocks, 1, 1 or 2], exact in float16
    multiples: Tensor  # [rows, blocks, groups, 1 or 2]

    def of_groups(self) -> tuple[Tensor, Tensor]:
        """Steps and offsets, each [rows, groups of a row, 1]."""
        both = (self.units * self.multiples).flatten(1, 2)
        return both[..., :1], both[..., 1:] if both.shape[2] > 1 else torch.zeros_like(both)


class _Field(NamedTuple):
    """Some bits of each of a block's numbers. A byte holds those of numbers that are `stride` apart."""

    source: str  # "codes"; "multiples", the steps' before the offsets'; or the bytes of the "units"
    low: int = 0
    width: int = 8
    stride: int = 1

    def pack(self, numbers: Tensor) -> Tensor:
        if self.width == 6:  # the first four of every eight lie whole, and the rest fill the gaps
            whole, spread = numbers.unflatten(-1, (2, 2, 4)).unbind(-2)
            nibbles = spread[..., 0, :] & 15 | spread[..., 1, :] << 4
            return torch.cat([(whole | spread >> 4 << 6).flatten(-2), nibbles], -1)
        bits = (numbers >> self.low & (1 << self.width) - 1).unflatten(-1, (-1, 8 // self.width, self.stride))
        return (bits << self._shifts(numbers)).sum(-2, dtype=torch.uint8).flatten(-2)

    def unpack(self, data: Tensor) -> Tensor:
        if self.width == 6:
            first, nibbles = data[..., :8].unflatten(-1, (2, 4)), data[..., 8:]
            spread = torch.stack([nibbles & 15, nibbles >> 4], -2) | first >> 6 << 4
            return torch.cat([first & 63, spread], -1).flatten(-2)
        bits = data.unflatten(-1, (-1, 1, self.stride)) >> self._shifts(data) & (1 << self.width) - 1
        return bits.flatten(-3) << self.low

    def _shifts(self, like: Tensor) -> Tensor:
        return torch.arange(0, 8, self.width, dtype=torch.uint8, device=like.device)[:, None]


@dataclass(frozen=True)
class Grid:
    name: str
    group: int
    levels: range | tuple[int, ...]  # if they start at 0, the groups have offsets
    multiples: range
    fields: tuple[_Field, ...]
    block: int = 256

    @property
    def has_offsets(self) -> bool:
        return self.levels[0] == 0

    @property
    def block_bytes(self) -> int:
        return sum(self._sizes())

    def snap_(self, values: Tensor) -> Tensor:
        """Turns values, in steps, into the nearest levels."""
        if isinstance(self.levels, range):
            return values.round_().clamp_(self.levels[0], self.levels[-1])
        return values.copy_(_from_table(values, _curve_tables(values.device)[1]))

    def pack(self, scales: Scales, levels: Tensor) -> Tensor:
        """Bytes [rows, blocks * block_bytes] of levels [rows, inputs]."""
        if isinstance(self.levels, range):
            codes = (levels - self.levels[0]).to(torch.uint8)
        else:
            codes = _from_table(levels, _curve_tables(levels.device)[0])
        numbers = {
            "codes": codes.unflatten(1, (-1, self.block)),
            "multiples": (scales.multiples.mT.flatten(2) + self._bias).to(torch.int8).view(torch.uint8),
            "units": scales.units.flatten().half().view(torch.uint8).view(*scales.units.shape[:2], -1),
        }
        return torch.cat([field.pack(numbers[field.source]) for field in self.fields], 2).flatten(1)

    def unpack(self, data: Tensor) -> tuple[Scales, Tensor]:
        numbers: dict[str, Tensor] = {}
        parts = data.unflatten(1, (-1, self.block_bytes)).split(self._sizes(), 2)
        for field, part in zip(self.fields, parts, strict=True):
            numbers[field.source] = field.unpack(part) | numbers.get(field.source, 0)
        units, codes = numbers["units"].view(torch.float16).float()[:, :, None], numbers["codes"].flatten(1)
        multiples = torch.ones_like(units)
        if "multiples" in numbers:
            multiples = (
                (numbers["multiples"].view(torch.int8).float() - self._bias).unflatten(2, (units.shape[3], -1)).mT
            )
        if isinstance(self.levels, range):
            return Scales(units, multiples), codes.float().add_(self.levels[0])
        return Scales(units, multiples), units.new_tensor(self.levels)[codes.int()]

    def values(self, data: Tensor) -> Tensor:
        scales, levels = self.unpack(data)
        steps, offsets = scales.of_groups()
        return levels.unflatten(1, (-1, self.group)).mul_(steps).sub_(offsets).flatten(1)

    def nearest(self, weight: Tensor, scales: Scales) -> Tensor:
        """The bytes of a float32 matrix under these scales."""
        steps, offsets = scales.of_groups()
        return self.pack(
            scales, self.snap_((weight.unflatten(1, (-1, self.group)) + offsets) * inverses(steps)).flatten(1)
        )

    @property
    def _bias(self) -> int:
        """Signed multiples are stored shifted, unless they take a whole byte."""
        return -self.multiples[0] if len(self.multiples) < 256 else 0

    def _sizes(self) -> list[int]:
        kinds = 1 + self.has_offsets
        counts = {"codes": self.block, "multiples": kinds * self.block // self.group, "units": 2 * kinds}
        return [counts[field.source] * field.width // 8 for field in self.fields]


def inverses(scales: Tensor) -> Tensor:
    return torch.where(scales == 0, 0.0, scales.reciprocal())


@cache
def _curve_tables(device: torch.device) -> tuple[Tensor, Tensor]:
    """The nearest code and level for each half of a step from -128 on: the levels' midpoints are such halves."""
    levels = torch.tensor(_CURVE, dtype=torch.float32, device=device)
    codes = ((torch.arange(512, dtype=torch.float32, device=device)[:, None] + 0.5) / 2 - 128 - levels).abs().argmin(1)
    return codes.to(torch.uint8), levels[codes]


def _from_table(values: Tensor, table: Tensor) -> Tensor:
    places = values.mul(2).add_(256).nan_to_num_().clamp_(0, 511).int()
    return table.index_select(0, places.flatten()).view(values.shape)


def _codes(low: int, width: int, stride: int) -> _Field:
    return _Field("codes", low, width, stride)


def _multiples(low: int, width: int, stride: int = 1) -> _Field:
    return _Field("multiples", low, width, stride)


_UNITS = _Field("units")
_Q3_K = _codes(2, 1, 32), _codes(0, 2, 32), _multiples(0, 4, 8), _multiples(4, 2, 4), _UNITS
GRIDS = (
    Grid("Q2_K", 16, range(4), range(16), (_multiples(0, 4, 16), _codes(0, 2, 32), _UNITS)),
    Grid("Q3_K", 16, range(-4, 4), range(-32, 32), _Q3_K),
    Grid("IQ4_XS", 32, _CURVE, range(-32, 32), (_UNITS, _multiples(4, 2), _multiples(0, 4), _codes(0, 4, 16))),
    Grid("Q4_K", 32, range(16), range(64), (_UNITS, _multiples(0, 6), _codes(0, 4, 32))),
    Grid("IQ4_NL", 32, _CURVE, range(1, 2), (_UNITS, _codes(0, 4, 16)), block=32),
    Grid("Q5_K", 32, range(32), range(64), (_UNITS, _multiples(0, 6), _codes(4, 1, 32), _codes(0, 4, 32))),
    Grid("Q6_K", 16, range(-32, 32), range(-128, 128), (_codes(0, 4, 64), _codes(4, 2, 32), _multiples(0, 8), _UNITS)),
)
