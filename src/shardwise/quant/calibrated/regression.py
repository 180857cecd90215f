"""A regression of the error that the rounded model has made so far on the inputs of some matrices."""

from itertools import pairwise

import torch
from torch import Tensor

from shardwise.layout import even_share
from shardwise.quant.calibrated.damage.hessians import Factor, Moments, limits
from shardwise.quant.calibrated.streaming import ALONE, Ranks


class Regression:
    """The errors are those of the inputs, which serve all matrices that read them, or else one matrix's `outputs`."""

    def __init__(
        self, name: str, inputs: int, device: torch.device, aims: bool = True, outputs: int = 0, ranks: Ranks = ALONE
    ) -> None:
        self._moments, self._of_inputs, self._ranks = Moments(name, inputs, device), not outputs, ranks
        shape = 2, outputs or inputs, inputs if aims else 0  # for each half of the batches
        self._products = torch.zeros(shape, dtype=torch.float32, device=device)

    def add(self, inputs: Tensor, errors: Tensor | None, half: int, weights: Tensor | None = None) -> None:
        if not len(inputs):
            return
        factors = limits(inputs) if weights is None else limits(inputs) * weights
        self._moments.add(limited := inputs * factors, weights)
        if errors is not None:
            limited_errors = errors * factors
            self._products[half].addmm_(limited_errors.mul_(limits(limited_errors, 2)).T, limited)

    def factor(self) -> Factor | None:
        """Collective. It sums what the ranks have added."""
        self._ranks.sum(self._products)
        return self._moments.factor(self._ranks)

    def corrected(self, weight: Tensor, factor: Factor) -> Tensor:
        """Collective. Most of such a fit is chance: each range of directions keeps the share that both halves show."""
        if not self._products.any() or not self._products.isfinite().all():
            return weight
        ranks = self._ranks
        own = slice(*even_share(len(weight), ranks.size, ranks.rank))
        first, second = (factor.whiten(weight[own] @ half if self._of_inputs else half[own]) for half in self._products)
        change = first + second
        agreed, totals = ranks.sum(torch.stack([4 * (first * second).sum(0), change.square().sum(0)]))
        for start, stop in pairwise([0, *(4**power for power in range(1, 10) if 4**power < len(totals)), None]):
            change[:, start:stop] *= (agreed[start:stop].sum() / totals[start:stop].sum()).nan_to_num().clamp(0, 1)
        whole = weight.new_zeros(weight.shape)
        whole[own] = factor.in_place(torch.linalg.solve_triangular(factor.lower, change, upper=False, left=False))
        return ranks.sum(whole).add_(weight)
