"""The two sides of the Hessian of a matrix's output error, made fit for new text.

One is the second moment of its inputs. The other couples its rows: where the loss feels outputs together, they can make
up for each other. That is so for a head's queries and keys, which reach the rest of the model only in their products.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from shardwise.errors import DataError
from shardwise.quant.calibrated.batches import InputBatch
from shardwise.quant.calibrated.streaming import ALONE, Ranks

_FEWEST_TOKENS = 4  # of a rare expert; with fewer, compensation may do harm
_PANEL = 192  # columns; only the lower triangle is summed
BAND = 64  # neighbouring rows that are looked at together
TURN = 8  # of which so many are rounded at a time
_WORTHWHILE = 0.75  # a smaller gain is mostly chance


def vectors(values: Tensor, batch: InputBatch) -> Tensor:
    """A copy in float32 [tokens, features], without padding."""
    real, rows = batch.real(values.shape[:-1]), values.detach().reshape(-1, values.shape[-1])
    return rows.to(torch.float32, copy=True) if real is None else rows[real.to(rows.device)].float()


def limits(rows: Tensor, times: float = 1.25) -> Tensor:
    """Factors [tokens, 1] that leave no row longer than so many times the median.

    A few tokens, such as the first, have activations a thousand times the others', and matter no more for that.
    """
    lengths = rows.norm(dim=1, keepdim=True)
    usual = lengths.where(lengths > 0, torch.nan).nanmedian()
    return (times * usual / lengths).nan_to_num_(1.0).clamp_(max=1)


class Moments:
    def __init__(self, name: str, width: int, device: torch.device) -> None:
        self.name, self.tokens = name, 0.0
        self._lower = torch.zeros(width, width, dtype=torch.float32, device=device)

    def add(self, inputs: Tensor, weights: Tensor | None = None) -> None:
        """If the inputs were scaled by uneven `weights`, they count as fewer."""
        count = len(inputs) if weights is None else (weights.square().sum() ** 2 / weights.pow(4).sum()).nan_to_num()
        self.tokens += float(count)
        panel = _PANEL if inputs.is_cpu else len(self._lower)
        for start in range(0, len(self._lower), panel):
            self._lower[start:, start : start + panel].addmm_(inputs[:, start:].T, inputs[:, start : start + panel])

    def factor(self, ranks: Ranks = ALONE) -> Factor | None:
        """Of what all ranks have added. None if there was next to no input, or none but zeros.

        A Hessian from a few thousand tokens shows correlations that are chance, and rounding would count on them. So
        each input gets a ridge in proportion to that part of its variance which the others do not explain.
        """
        self.tokens = float(ranks.sum(torch.tensor(self.tokens, dtype=torch.float64)))
        if not ranks.sum(self._lower).isfinite().all():
            raise DataError(f"The inputs of {self.name} are not finite. Check the calibration, or use float32.")
        variances = self._lower.diagonal()
        if not (live := variances > 0).any() or self.tokens < _FEWEST_TOKENS:
            return None
        hessian, scarcity = self._lower.tril() + self._lower.tril(-1).T, len(variances) / self.tokens
        padded = variances.where(live, variances[live].median())
        own = _inverse_diagonal(_cholesky(hessian, (0.1 * scarcity + 1e-4) * padded), ranks).reciprocal()
        ridge = 3.3 * math.sqrt(scarcity) * (0.7 * own * live + 0.3 * own[live].median()) + 1e-4 * variances
        order = variances.argsort(stable=True)
        return Factor(order, _cholesky(hessian[order][:, order], ridge[order]))


@dataclass(frozen=True, eq=False)
class Factor:
    """`lower @ lower.T` is the Hessian with its inputs in `order`: the weakest first. They are rounded last."""

    order: Tensor
    lower: Tensor

    def whiten(self, rows: Tensor) -> Tensor:
        """In each row, what the earlier inputs do not explain of each input, in units of its spread."""
        return torch.linalg.solve_triangular(self.lower.T, rows[:, self.order], upper=True, left=False)

    def in_place(self, columns: Tensor) -> Tensor:
        """From `order` back to the matrix's own."""
        return torch.empty_like(columns).index_copy_(-1, self.order, columns)

    @property
    def costs(self) -> Tensor:
        """Of a unit of squared rounding error in each column, once the weaker ones have made up for it."""
        return self.in_place(self.lower.diagonal().square())


def _cholesky(hessian: Tensor, ridge: Tensor) -> Tensor:
    for _ in range(8):  # float32's own error may have made it indefinite
        (damped := hessian.clone()).diagonal().add_(ridge)
        lower, failed = torch.linalg.cholesky_ex(damped)
        if not failed:
            return lower
        ridge = 10 * ridge
    return (hessian.diagonal() + ridge).clamp(min=torch.finfo(torch.float32).tiny).sqrt().diag()


def _inverse_diagonal(lower: Tensor, ranks: Ranks) -> Tensor:
    """Of `lower @ lower.T`: the squared lengths of the columns of `lower`'s inverse, which is triangular too."""
    diagonal, panel = lower.new_zeros(len(lower)), max(_PANEL, len(lower) // 16)
    for start in ranks.own(range(0, len(lower), panel)):
        rest = lower[start:, start:]
        columns = torch.eye(len(rest), min(panel, len(rest)), dtype=lower.dtype, device=lower.device)
        diagonal[start : start + panel] = torch.linalg.solve_triangular(rest, columns, upper=False).square_().sum(0)
    return ranks.sum(diagonal)


def in_bands(values: Tensor) -> Tensor:
    """[..., rows] as [..., bands, BAND]."""
    return pad(values, (0, -values.shape[-1] % BAND)).unflatten(-1, (-1, BAND))


def band_moments(gradients: Tensor) -> Tensor:
    """[bands, BAND, BAND] of gradients [tokens, rows]. Those of drawn labels have heavy tails, which are tempered."""
    lengths = gradients.norm(dim=1, keepdim=True)
    bands = in_bands(gradients * lengths.rsqrt().where(lengths > 0, 0)).transpose(0, 1)
    return bands.mT @ bands


@dataclass(frozen=True, eq=False)
class Coupling:
    order: Tensor  # [bands, BAND]: rows of the matrix, padded to whole bands, in the order of their turns
    feedback: Tensor  # [bands, BAND, BAND]: how much of an earlier turn's error each row takes on
    remaining: float  # the share of the damage that this leaves

    def of_bands(self, start: int, stop: int) -> Coupling:
        return Coupling(self.order[start:stop] - start * BAND, self.feedback[start:stop], self.remaining)


def couple(moments: Tensor, weight: Tensor) -> Coupling | None:
    """None where it is not worth the time."""
    noise, variances = in_bands(weight.square().mean(1)), moments.diagonal(dim1=1, dim2=2)
    if not (plain := float((variances * noise).sum())) > 0:
        return None
    order = (variances * noise).argsort(dim=1, descending=True, stable=True)
    bands = torch.arange(len(order), device=order.device)[:, None]
    moments = moments[bands[..., None], order[..., None], order[:, None]] / variances.mean()
    moments += torch.diag_embed(0.1 * moments.diagonal(dim1=1, dim2=2) + 1e-6)
    feedback = torch.zeros_like(moments)
    for end in range(TURN, BAND, TURN):
        turn = slice(end - TURN, end)
        feedback[:, end:, turn] = torch.linalg.solve(moments[:, end:, end:], moments[:, end:, turn])
    spread = torch.eye(BAND, device=order.device, dtype=moments.dtype) - feedback
    left = ((moments @ spread) * spread).sum(1)
    remaining = float((left * noise[bands, order]).sum() * variances.mean()) / (1.1 * plain)
    return Coupling(order + BAND * bands, feedback, remaining) if remaining < _WORTHWHILE else None
