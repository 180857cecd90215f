"""The values to which a weight is rounded. They come out the same, bit for bit, however the weight is sharded."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from shardwise.quant.moq.groups import Groups, Patch

HALF_STEP_BITS = 8  # up to this width a step is a float16, as in `formats.Packed`
_TERNARY_THRESHOLD = 0.7  # of the mean magnitude
_NARROWEST_RANGE = 2.0**-7  # of the magnitude, so that the zero point of a constant group is still an exact float32
_FIXED_POINT = 2.0**30

Values = Callable[[], Iterator[tuple[Tensor, Tensor]]]  # a pass over a share: each patch's values and groups
Reduction = tuple[Tensor, Literal["max", "sum"]]  # [2, groups], to be reduced in place over the ranks that share them


class Levels(NamedTuple):
    """By group. A weight is `step` times a whole number."""

    step: Tensor
    lowest: Tensor | None = None  # of those numbers, if the grid is asymmetric
    threshold: Tensor | None = None  # if it is ternary, the magnitude up to which the number is zero


@dataclass(frozen=True)
class MoqGrid:
    groups: Groups
    bits: int
    symmetric: bool = True  # always, below 3 bits
    noise_key: int | None = None  # 32 bits, for stochastic rounding

    def fit(self, values: Values, count: int, device: torch.device) -> Generator[Reduction, None, Levels]:
        """The levels of `count` groups. Every grid asks first for a maximum, and then for sums or nothing."""
        extremes = torch.full((2, count), -torch.inf, dtype=torch.float32, device=device)
        for patch, groups in values():
            extremes[0].scatter_reduce_(0, groups.flatten(), patch.amin(2).neg_().flatten(), "amax")
            extremes[1].scatter_reduce_(0, groups.flatten(), patch.amax(2).flatten(), "amax")
        yield extremes, "max"
        peak = extremes.amax(0)
        if self.bits > 2 and self.symmetric:
            return Levels(self._step(2 * peak))
        if self.bits > 2:
            step = self._step(torch.maximum(extremes.sum(0), peak * _NARROWEST_RANGE))
            return Levels(step, lowest=(-extremes[0] / step).round_())
        mean = yield from _mean_magnitude(values, peak, None)
        if self.bits == 1:
            return Levels(_up_to_half(mean))
        threshold = mean * _TERNARY_THRESHOLD
        return Levels(_up_to_half((yield from _mean_magnitude(values, peak, threshold))), threshold=threshold)

    def multiples(self, values: Tensor, patch: Patch, levels: Levels) -> Tensor:
        """How many steps each of a patch's float32 values becomes."""
        if self.bits == 1:
            return (values >= 0).float().mul_(2).sub_(1)
        if levels.threshold is not None:
            return values.sign().mul_(values.abs() > levels.threshold[patch.groups])
        scaled = values / levels.step[patch.groups]
        if self.noise_key is not None:
            scaled += _noise(patch, self.noise_key)
        if levels.lowest is None:
            return scaled.round_().clamp_(-(1 << self.bits - 1), (1 << self.bits - 1) - 1)
        lowest = levels.lowest[patch.groups]
        return scaled.round_().clamp_(lowest, lowest + ((1 << self.bits) - 1))

    def _step(self, reach: Tensor) -> Tensor:
        step = (reach / (1 << self.bits)).clamp_(min=torch.finfo(torch.float32).tiny)
        return _up_to_half(step) if self.bits <= HALF_STEP_BITS else step


def _mean_magnitude(values: Values, peak: Tensor, above: Tensor | None) -> Generator[Reduction, None, Tensor]:
    """Adds integers, because a sum of floats would depend on where the ranks cut the group."""
    totals = torch.zeros(2, len(peak), dtype=torch.int64, device=peak.device)
    unit = peak.clamp(min=torch.finfo(torch.float32).tiny)
    for patch, groups in values():
        magnitudes = patch.abs()
        counted = torch.ones_like(patch, dtype=torch.bool) if above is None else magnitudes > above[groups]
        whole = magnitudes.div_(unit[groups]).mul_(_FIXED_POINT).mul_(counted).long()
        totals[0].index_add_(0, groups.flatten(), whole.sum(2).flatten())
        totals[1].index_add_(0, groups.flatten(), counted.sum(2).flatten())
    yield totals, "sum"
    return (totals[0] // totals[1].clamp(min=1)).float() / _FIXED_POINT * peak


def _up_to_half(steps: Tensor) -> Tensor:
    """Up, since a step that was rounded down would clip. One past float16's range is infinite, and makes NaNs."""
    nearest = steps.half()
    return torch.where(nearest < steps, nearest.nextafter(torch.full_like(nearest, torch.inf)), nearest).float()


def _noise(patch: Patch, key: int) -> Tensor:
    """Uniform in (-0.5, 0.5), and a function of the key and the place in the logical tensor alone."""
    state = (patch.starts + key).int() + torch.arange(patch.width, dtype=torch.int32, device=patch.starts.device)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):  # MurmurHash3's mixer, in signed arithmetic
        state ^= (state >> shift) & ((1 << 32 - shift) - 1)
        state *= factor - (1 << 32)
    return (state >> 9).float().add_(0.5).mul_(2.0**-23)
