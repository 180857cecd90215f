"""Rounds a matrix a column at a time, and lets what is not rounded yet make up for each error, as GPTQ does."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from shardwise.formats import Format, Packed, in_groups, inverses, pack, positive_step, row_blocks, up_to_half
from shardwise.quant.calibrated.hessians import BAND, TURN, Coupling, Factor

_TRIALS = 12
_PANEL = 64  # columns between two matrix products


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


def round_matrix(weight: Tensor, format: Format, factor: Factor, coupling: Coupling | None = None) -> Packed:
    """The strongest inputs go first. The scales are fixed beforehand, so the groups stay runs of neighbours."""
    rounder = _Rounder(format, factor)
    codes, scales, zeros = rounder(weight)[:3] if coupling is None else _in_turns(weight, rounder, coupling)
    zeros = zeros.to(torch.uint8).contiguous()
    parts = pack(codes, format.bits), scales.half().contiguous(), None if format.symmetric else zeros
    return Packed(format, weight.shape[1], *parts)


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
        self._format, self._factor, self._costs = format, factor, factor.costs
        self._feedback = (factor.lower / factor.lower.diagonal()).T.contiguous()
        self._groups = (factor.order // format.group_size).tolist()

    def __call__(self, weight: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Codes, scales, zero points and errors."""
        factor, feedback, (bottom, top) = self._factor, self._feedback, self._format.code_range
        grid = search_scales(weight, self._format, self._costs)
        scales, zeros = grid.scales.T.contiguous(), grid.zeros.T.contiguous()
        groups = list(zip(scales, inverses(scales), bottom - zeros, top - zeros, strict=True))
        errors = weight.T[factor.order].contiguous()  # a column turns from its weights into its errors
        codes = torch.empty_like(errors, dtype=torch.uint8)
        for end in range(len(errors), 0, -_PANEL):
            start = max(0, end - _PANEL)
            steps = torch.addmm(errors[start:end], feedback[start:end, end:], errors[end:])
            done = torch.zeros_like(steps)
            columns = steps, errors[start:end], done, feedback[start:end, start:end], self._groups[start:end]
            across = done.T
            for step, own, error, shares, group in reversed(list(zip(*columns, strict=True))):
                scale, inverse, lowest, highest = groups[group]
                step.addmv_(across, shares).mul_(inverse).round_().clamp_(lowest, highest)
                torch.addcmul(own, step, scale, value=-1, out=error)
            errors[start:end], codes[start:end] = done, steps.add_(zeros[self._groups[start:end]])
        places = factor.order.argsort()
        return codes[places].T.contiguous(), grid.scales, grid.zeros, errors[places].T
