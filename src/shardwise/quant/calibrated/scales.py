"""Chooses each group's scale by the error that it leaves, where some columns count more than others."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise.formats import Format, in_groups, positive_step, row_blocks, up_to_half

_TRIALS = 12


class Grid(NamedTuple):
    scales: Tensor  # [rows, groups] in float32, and exact in float16
    zeros: Tensor
    errors: Tensor  # [rows]


def code_range(format: Format) -> tuple[int, int]:
    """Symmetric 8-bit groups leave out -128, as in plain rounding."""
    return int(format.symmetric and format.bits == 8), (1 << format.bits) - 1


def inverses(scales: Tensor) -> Tensor:
    return torch.where(scales == 0, 0.0, scales.reciprocal())


def search_scales(weight: Tensor, format: Format, costs: Tensor) -> Grid:
    size = format.padded_group(weight.shape[1])
    costs = in_groups(costs[None], size)[0, ..., None]
    parts = [
        _search(in_groups(weight[start:stop], size).transpose(0, 1).contiguous(), format, costs)
        for start, stop in row_blocks(len(weight), 2 * weight.shape[1], weight.device)
    ]
    return Grid(*(torch.cat(each) for each in zip(*parts, strict=True)))


def _search(groups: Tensor, format: Format, costs: Tensor) -> Grid:
    """`groups` is [groups, rows, size]. The trials go from a little room to spare to clipping a few steps."""
    low, high = groups.amin(2).clamp_(max=0)[:, None], groups.amax(2).clamp_(min=0)[:, None]
    bottom, top = code_range(format)
    most = 1.25 + 0.5 * math.log2(groups.shape[2] / 32)
    clipped = torch.linspace(-0.75, most, _TRIALS, dtype=torch.float32, device=groups.device)[:, None]
    if format.symmetric and format.positive:
        scales = up_to_half(positive_step(low, high, format.middle - bottom + clipped, format))
        zeros = torch.full_like(scales, format.middle)
    elif format.symmetric:  # the sign sends the extreme to the side that has one more code
        scales = up_to_half(torch.maximum(high, -low) / (format.middle - bottom + clipped))
        scales = scales.where(high <= -low, -scales)
        zeros = torch.full_like(scales, format.middle)
    else:
        scales = up_to_half((high - low) / (top + 0.5 + 1.5 * clipped))
        zeros = (top / 2 - (high + low) / 2 * inverses(scales)).round_().clamp_(0, top)
    steps = groups[:, None] * inverses(scales)[..., None]
    if not format.symmetric:
        steps += zeros[..., None]
    shift = format.middle if format.symmetric else 0
    misses = steps.round().clamp_(bottom - shift, top - shift).sub_(steps).square_()
    errors = (misses.flatten(1, 2) @ costs).view_as(scales) * scales.square()
    least, best = errors.min(1, keepdim=True)
    return Grid(scales.gather(1, best)[:, 0].T, zeros.gather(1, best)[:, 0].T, least.sum((0, 1)))
