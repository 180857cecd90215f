"""Rounds a matrix a column at a time, and lets what is not rounded yet make up for each error, as GPTQ does."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from shardwise.formats import BlockFormat, Format, Packed, in_groups, pack, positive_step, row_blocks, up_to_half
from shardwise.ggml import Scales, choose_scales, inverses
from shardwise.quant.calibrated.damage.hessians import BAND, TURN, Coupling, Factor

_TRIALS = 12
_PANEL = 64  # columns between two matrix products
_MOST_ROWS = 8192  # at a time; a vocabulary has many more

Snap = Callable[[Tensor], Tensor]


class GroupScales(NamedTuple):
    scales: Tensor  # [rows, groups] in float32, and exact in float16
    zeros: Tensor
    errors: Tensor  # [rows]


def search_scales(weight: Tensor, format: Format, costs: Tensor) -> GroupScales:
    size = format.padded_group(weight.shape[1])
    costs = in_groups(costs[None], size)[0, ..., None]
    parts = [
        _search(in_groups(weight[start:stop], size).transpose(0, 1).contiguous(), format, costs)
        for start, stop in row_blocks(len(weight), 2 * weight.shape[1], weight.device)
    ]
    return GroupScales(*(torch.cat(each) for each in zip(*parts, strict=True)))


def _search(groups: Tensor, format: Format, costs: Tensor) -> GroupScales:
    """`groups` is [groups, rows, size]. The trials go from a little room to spare to clipping a few steps."""
    low, high = groups.amin(2).clamp_(max=0)[:, None], groups.amax(2).clamp_(min=0)[:, None]
    bottom, top = format.code_range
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
    return GroupScales(scales.gather(1, best)[:, 0].T, zeros.gather(1, best)[:, 0].T, least.sum((0, 1)))


def rounding_errors(weight: Tensor, format: Format, costs: Tensor) -> Tensor:
    """Of each row, under the scales that `round_matrix` would give it."""
    if isinstance(format, BlockFormat):
        return choose_scales(format.grid, weight, costs)[1]
    return search_scales(weight, format, costs).errors


def round_matrix(weight: Tensor, format: Format, factor: Factor, coupling: Coupling | None = None) -> Packed:
    """The strongest inputs go first. The scales are fixed beforehand, so the groups stay runs of neighbours."""
    rounder = _Rounder(format, factor)
    if coupling is not None:
        return Packed(format, weight.shape[1], *_in_turns(weight, rounder, coupling))
    parts = [rounder(rows.float())[:-1] for rows in weight.split(_MOST_ROWS)]
    return Packed(format, weight.shape[1], *map(torch.cat, zip(*parts, strict=True)))


def _in_turns(weight: Tensor, rounder: _Rounder, coupling: Coupling) -> list[Tensor]:
    wanted, turns = pad(weight, (0, 0, 0, -len(weight) % BAND))[coupling.order], []
    for end in range(TURN, BAND + 1, TURN):
        turn = slice(end - TURN, end)
        *parts, errors = (each.unflatten(0, (-1, TURN)) for each in rounder(wanted[:, turn].flatten(0, 1)))
        wanted[:, end:] += coupling.feedback[:, end:, turn] @ errors
        turns.append(parts)
    places = coupling.order.flatten().argsort()[: len(weight)]
    return [torch.cat(parts, 1).flatten(0, 1)[places] for parts in zip(*turns, strict=True)]


class _Rounder:
    """With H = L D L' and errors e = w - q, the cost is the sum of D[j] (e[j] + L[j+1:, j] e[j+1:])^2."""

    def __init__(self, format: Format, factor: Factor) -> None:
        self._format, self._order, self._costs = format, factor.order, factor.costs
        self._feedback = (factor.lower / factor.lower.diagonal()).T.contiguous()
        size = format.grid.group if isinstance(format, BlockFormat) else format.group_size
        self._groups, self._places = (factor.order // size).tolist(), factor.order.argsort()

    def __call__(self, weight: Tensor) -> tuple[Tensor, ...]:
        """The tensors of the packed matrix, and then the errors."""
        if isinstance(format := self._format, BlockFormat):
            return self._on_grid(weight, format)
        (bottom, top), found = format.code_range, search_scales(weight, format, self._costs)
        snaps = [partial(_snap_, bottom - zeros, top - zeros) for zeros in found.zeros.T.contiguous()]
        levels, errors = self._feed_back(weight, found.scales, snaps)
        levels += found.zeros.repeat_interleave(format.padded_group(weight.shape[1]), 1)[:, : weight.shape[1]]
        zeros = () if format.symmetric else (found.zeros.to(torch.uint8).contiguous(),)
        return pack(levels.to(torch.uint8), format.bits), found.scales.half().contiguous(), *zeros, errors

    def _on_grid(self, weight: Tensor, format: BlockFormat) -> tuple[Tensor, ...]:
        grid, blocks = format.grid, row_blocks(len(weight), weight.shape[1], weight.device)
        parts = [choose_scales(grid, weight[start:stop], self._costs)[0] for start, stop in blocks]
        steps, offsets = (scales := Scales(*map(torch.cat, zip(*parts, strict=True)))).of_groups()
        shifted = (in_groups(weight, grid.group) + offsets).flatten(1)
        levels, errors = self._feed_back(shifted, steps[..., 0], [grid.snap_] * steps.shape[1])
        return *Packed.of_blocks(format, grid.pack(scales, levels)).tensors().values(), errors

    def _feed_back(self, weight: Tensor, scales: Tensor, snaps: Sequence[Snap]) -> tuple[Tensor, Tensor]:
        """Levels and errors. Each group has its scales, and a way from any number of steps to a level."""
        feedback, scales = self._feedback, scales.T.contiguous()
        groups = list(zip(scales, inverses(scales), snaps, strict=True))
        errors = weight.T[self._order].contiguous()  # a column turns from its weights into its errors
        levels = torch.empty_like(errors, dtype=torch.int16)
        for end in range(len(errors), 0, -_PANEL):
            start = max(0, end - _PANEL)
            steps = torch.addmm(errors[start:end], feedback[start:end, end:], errors[end:])
            done = torch.zeros_like(steps)
            columns = steps, errors[start:end], done, feedback[start:end, start:end], self._groups[start:end]
            across = done.T
            for step, own, error, shares, group in reversed(list(zip(*columns, strict=True))):
                scale, inverse, snap = groups[group]
                torch.addcmul(own, snap(step.addmv_(across, shares).mul_(inverse)), scale, value=-1, out=error)
            errors[start:end], levels[start:end] = done, steps
        return levels[self._places].T.contiguous().float(), errors[self._places].T


def _snap_(lowest: Tensor, highest: Tensor, steps: Tensor) -> Tensor:
    return steps.round_().clamp_(lowest, highest)
