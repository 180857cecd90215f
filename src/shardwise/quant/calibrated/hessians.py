"""The Hessian of a matrix's output error, which is the second moment of its inputs, made fit for new text."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from shardwise.errors import DataError
from shardwise.quant.calibrated.batches import InputBatch

_FEWEST_TOKENS = 4  # of a rare expert; with fewer, compensation may do harm
_PANEL = 192  # columns; only the lower triangle is summed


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
        self.name, self.tokens = name, 0
        self._lower = torch.zeros(width, width, dtype=torch.float32, device=device)

    def add(self, inputs: Tensor) -> None:
        self.tokens += len(inputs)
        panel = _PANEL if inputs.is_cpu else len(self._lower)
        for start in range(0, len(self._lower), panel):
            self._lower[start:, start : start + panel].addmm_(inputs[:, start:].T, inputs[:, start : start + panel])

    def factor(self) -> Factor | None:
        """None if there was next to no input, or none but zeros.

        A Hessian from a few thousand tokens shows correlations that are chance, and rounding would count on them. So
        each input gets a ridge in proportion to that part of its variance which the others do not explain.
        """
        if not self._lower.isfinite().all():
            raise DataError(f"The inputs of {self.name} are not finite. Check the calibration, or use float32.")
        variances = self._lower.diagonal()
        if not (live := variances > 0).any() or self.tokens < _FEWEST_TOKENS:
            return None
        hessian, scarcity = self._lower.tril() + self._lower.tril(-1).T, len(variances) / self.tokens
        padded = variances.where(live, variances[live].median())
        own = torch.cholesky_inverse(_cholesky(hessian, (0.1 * scarcity + 1e-4) * padded)).diagonal().reciprocal()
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
