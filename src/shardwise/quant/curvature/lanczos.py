"""The eigenvalue of largest magnitude, by the Lanczos recurrence.

It keeps three vectors and no basis. The basis loses its orthogonality only towards eigenvectors that have converged
(Paige), which repeats their eigenvalues and does not move them.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from shardwise.quant.curvature.hessian import Operator

_TIE = 1e-4  # between two ends of one magnitude, rounding must not choose the sign


class Top(NamedTuple):
    value: float
    converged: bool
    products: int


class RitzValue(NamedTuple):
    value: float
    residual: float  # some eigenvalue lies this near to `value`
    rival: float  # the magnitude that the other end of the spectrum may yet reach
    final: bool  # there is no direction left to explore


def estimates(operator: Operator) -> Iterator[RitzValue]:
    """One for each product."""
    vector = operator.start()
    vector /= math.sqrt(operator.dot(vector, vector))
    previous, rounding = None, torch.finfo(vector.dtype).eps
    diagonal: list[float] = []
    beside: list[float] = []
    while True:
        following = operator(vector)
        if previous is not None:
            following.sub_(previous, alpha=beside[-1])
        diagonal.append(operator.dot(following, vector))
        if math.isfinite(diagonal[-1]):
            following.sub_(vector, alpha=diagonal[-1])
        length = math.sqrt(operator.dot(following, following))
        if not math.isfinite(diagonal[-1] + length):
            yield RitzValue(math.nan, math.nan, math.nan, True)
            return
        values, vectors = np.linalg.eigh(np.diag(diagonal) + np.diag(beside, -1))
        residuals = length * np.abs(vectors[-1])
        top, other = (0, -1) if -values[0] > values[-1] * (1 + _TIE) else (-1, 0)
        away = values[other] if top == 0 else -values[other]
        final = bool(length <= rounding * abs(values[top]))
        yield RitzValue(float(values[top]), float(residuals[top]), float(away + residuals[other]), final)
        if final:
            return
        beside.append(length)
        previous, vector = vector, following.div_(length)


def top_eigenvalue(operator: Operator, tol: float, max_iter: int) -> Top:
    """Stops when, twice in a row, the residual is within `tol` and the other end of the spectrum cannot overtake.

    Once is not enough: a blend of two close eigenvalues has a small residual until the next product parts them.
    """
    if not operator.size:
        return Top(0.0, True, 0)
    passed = 0
    for products, estimate in enumerate(estimates(operator), 1):
        size = abs(estimate.value)
        passed = passed + 1 if estimate.residual <= tol * size and estimate.rival <= (1 + tol + _TIE) * size else 0
        converged = passed == 2 or (estimate.final and math.isfinite(size))
        if converged or products == max_iter:
            break
    return Top(estimate.value, converged, products)
