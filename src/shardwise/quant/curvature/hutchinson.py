"""Each block's mean eigenvalue, from probes that all blocks share.

For random signs z, the part of z'Hz that belongs to a block has the trace of that block as its expectation. The other
blocks add noise to it and no bias, so one product serves them all.
"""

import math
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from shardwise.quant.curvature.hessian import Hessian
from shardwise.quant.curvature.weights import LogicalParam

_FEWEST_TO_STOP = 16  # a standard error from fewer probes is too often small by chance


class Mean(NamedTuple):
    value: float
    standard_error: float
    probes: int


def samples(hessian: Hessian, blocks: Mapping[str, Sequence[LogicalParam]]) -> Iterator[dict[str, float]]:
    """One estimate of each block's mean eigenvalue for each probe. It leaves out a block after a non-finite one."""
    counts = {name: hessian.block(weights).size for name, weights in blocks.items()}
    live, index = [name for name in blocks if counts[name]], 0

    def probe(names: Sequence[str]) -> dict[str, float]:
        parts = hessian.probe(dict.fromkeys(weight for name in names for weight in blocks[name]), index)
        return {name: sum(parts[weight] for weight in blocks[name]) / counts[name] for name in names}

    while live:
        sample = probe(live)
        for name in live:
            if not math.isfinite(sample[name]) and len(live) > 1:  # it may have come from another block
                sample |= probe([name])
        live, index = [name for name in live if math.isfinite(sample[name])], index + 1
        yield sample


def mean_eigenvalues(
    estimates: Iterable[Mapping[str, float]], blocks: Iterable[str], tol: float | None, max_probes: int
) -> dict[str, Mean]:
    """With a `tol`, it stops early once every standard error is within that fraction of its mean."""
    drawn: dict[str, list[float]] = {name: [] for name in blocks}
    for count, sample in enumerate(estimates, 1):
        for name, value in sample.items():
            drawn[name].append(value)
        means = (_summary(drawn[name]) for name in sample)
        may_stop = tol is not None and count >= _FEWEST_TO_STOP
        if count == max_probes or (may_stop and not any(m.standard_error > (tol or 0) * abs(m.value) for m in means)):
            break
    return {name: _summary(values) for name, values in drawn.items()}


def _summary(values: Sequence[float]) -> Mean:
    count = len(values)
    if not count:
        return Mean(0.0, 0.0, 0)
    if not math.isfinite(values[-1]):
        return Mean(math.nan, math.nan, count)
    mean = statistics.fmean(values)
    spread = math.dist(values, [mean] * count)
    return Mean(mean, spread / math.sqrt(count * (count - 1)) if count > 1 else math.inf, count)
