"""Chooses a matrix's scales on a grid: first each group's own best, then the best that its block can store."""

from itertools import product

import torch
from torch import Tensor

from shardwise.ggml.grids import Grid, Scales, inverses

_LARGEST = 65504.0  # of float16


def choose_scales(grid: Grid, weight: Tensor, costs: Tensor) -> tuple[Scales, Tensor]:
    """And each row's error. `costs`, of a squared error, are for each column or each element of the float32 matrix."""
    # With the groups along the last dimension every operation, sums included, runs over long vectors.
    groups = weight.reshape(-1, grid.group).T.contiguous()
    costs = costs.expand_as(weight).reshape(-1, grid.group).T.contiguous()
    shares = (costs + 1e-30) / (costs + 1e-30).sum(0)
    ideal = (_with_offsets if grid.has_offsets else _about_zero)(grid, groups, shares)
    ideal = ideal.view(len(ideal), -1, grid.block // grid.group)
    # The multiples reach further below zero than above, so the largest goes there.
    units = _outward_to_half(_extremes(ideal, 2)[..., None] / grid.multiples[-1 if grid.has_offsets else 0])
    wanted, first, last = ideal * inverses(units), grid.multiples[0], grid.multiples[-1]
    choices = [[each.floor(), each.floor() + 1] if first < last else [each] for each in wanted]
    best, least = torch.zeros_like(wanted), torch.full_like(groups[0], torch.inf)
    for choice in product(*choices):
        multiples = torch.stack(choice).clamp_(first, last)
        step, *offset = (multiples * units).flatten(1)
        shifted = groups + offset[0] if offset else groups
        errors = grid.snap_(shifted * inverses(step)).mul_(step).sub_(shifted).square_().mul_(costs).sum(0)
        best, least = multiples.where((errors < least).view_as(best[0]), best), least.minimum(errors)
    units, best = (each.unflatten(1, (len(weight), -1)).permute(1, 2, 3, 0) for each in (units, best))
    return Scales(units, best), least.view(len(weight), -1).sum(1)


def _about_zero(grid: Grid, groups: Tensor, shares: Tensor) -> Tensor:
    """Steps [1, groups]. Each trial sends the extreme to some level, and fits a step to the levels that this gives."""
    if isinstance(grid.levels, range):
        ends = [grid.levels[0] + more / 4 for more in range(-4, 6)]
    else:
        ends = [*range(-145, -105, 8), *range(100, 135, 8)]
    relative, weighted = groups * inverses(_extremes(groups, 0)), groups * shares
    best, most = torch.zeros_like(groups[0]), torch.zeros_like(groups[0])
    for end in ends:
        levels = grid.snap_(relative * end)
        overlap = (levels * weighted).sum(0)
        steps = overlap * inverses(levels.square_().mul_(shares).sum(0))
        explained = steps * overlap
        best, most = steps.where(explained > most, best), most.maximum(explained)
    return best[None]


def _with_offsets(grid: Grid, groups: Tensor, shares: Tensor) -> Tensor:
    """Steps and offsets [2, groups]. Each trial clips some of a step at either end, and fits a line to the levels."""
    low, top = groups.amin(0).clamp_(max=0), grid.levels[-1]
    reach, weighted = groups.amax(0) - low, groups * shares
    relative, mean = (groups - low) * inverses(reach), weighted.sum(0)
    best, most = torch.stack([reach / top, -low]), torch.zeros_like(low)
    for below, above in product((-0.2, 0.15, 0.5), repeat=2):
        levels = grid.snap_((relative * (top + below + above)).sub_(below))
        scaled = levels * shares
        middle, overlap, square = scaled.sum(0), (levels * weighted).sum(0), scaled.mul_(levels).sum(0)
        spread = square - middle.square()
        steps = ((overlap - middle * mean) / spread).where(spread > 1e-4, reach / top)
        offsets = steps * middle - mean
        steps, offsets = steps.where(offsets >= 0, overlap * inverses(square)).clamp_(min=0), offsets.clamp_(min=0)
        explained = steps * (2 * overlap - steps * square + 2 * offsets * middle) - offsets * (offsets + 2 * mean)
        best, most = torch.stack([steps, offsets]).where(explained > most, best), most.maximum(explained)
    return best


def _extremes(values: Tensor, dim: int) -> Tensor:
    low, high = values.amin(dim), values.amax(dim)
    return high.where(high > -low, low)


def _outward_to_half(values: Tensor) -> Tensor:
    """A subnormal unit that was rounded toward zero would clip much of its block."""
    nearest = values.clamp(-_LARGEST, _LARGEST).half()
    is_short = (nearest.abs() < values.abs()) & (nearest.abs() < _LARGEST)
    return (nearest.view(torch.int16) + is_short).view(torch.float16).float()
