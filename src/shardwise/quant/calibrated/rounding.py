"""Rounds a matrix a column at a time, and lets what is not rounded yet make up for each error, as GPTQ does."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from shardwise.formats import Format, Packed, pack
from shardwise.quant.calibrated.coupling import BAND, TURN, Coupling
from shardwise.quant.calibrated.hessians import Factor
from shardwise.quant.calibrated.scales import code_range, inverses, search_scales

_PANEL = 64  # columns between two matrix products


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
        factor, feedback, (bottom, top) = self._factor, self._feedback, code_range(self._format)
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
