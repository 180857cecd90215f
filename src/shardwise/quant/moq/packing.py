"""A whole weight and its grid, as an entry of a quantized folder that holds exactly the rounded values."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwise.formats import UNIT, Format, Packed, pack
from shardwise.layout import Box
from shardwise.quant.folder import PackedSpec
from shardwise.quant.moq.grid import HALF_STEP_BITS, Levels, MoqGrid
from shardwise.quant.moq.groups import Groups, ShardGroups
from shardwise.quant.moq.runs import Runs, pack_stream


def entry_for(
    grid: MoqGrid, transposed: bool | None, zeros_fit: bool, fetch: Callable[[], Tensor]
) -> tuple[PackedSpec | Runs, Callable[[], Any]]:
    """With what makes it from `fetch`, the unrounded weight. `transposed` is None if inference does not pack it."""
    if transposed is not None and zeros_fit and 2 <= grid.bits <= HALF_STEP_BITS:
        outputs, inputs = grid.groups.shape[:: -1 if transposed else 1]
        if size := _inputs_with_one_step(grid.groups, inputs, transposed):
            entry = PackedSpec(Format(grid.bits, size, grid.symmetric), (outputs, inputs), transposed)
            return entry, partial(_as_matrix, grid, entry, fetch)
    return Runs(grid.groups, grid.bits, grid.symmetric), partial(_as_runs, grid, fetch)


def _inputs_with_one_step(groups: Groups, inputs: int, transposed: bool) -> int | None:
    """The largest size for the groups of a `Packed` at which each lies within one of ours."""
    if groups.count == 1:
        size = inputs
    elif groups.transposed != transposed:  # runs through [inputs, outputs]: only bands of whole rows will do
        size = 1 if groups.size % groups.shape[1] else groups.size // groups.shape[1]
    else:
        size = groups.size if groups.line == inputs else math.gcd(groups.size, inputs)
    if size == inputs:
        return -(-inputs // UNIT) * UNIT
    return None if size % UNIT else size


def rounded_whole(grid: MoqGrid, weight: Tensor, float_share: float) -> Tensor:
    """What training computes with, in float32: the weight on its grid, blended with its own values."""
    weight = weight.float().contiguous()
    (share, levels), rounded = _fit_whole(grid, weight), torch.empty_like(weight)
    for patch in share.patches(weight.device):
        patch.view(rounded).copy_(grid.multiples(patch.view(weight), patch, levels).mul_(levels.step[patch.groups]))
    return rounded.mul_(1 - float_share).add_(weight * float_share) if float_share else rounded


def _fit_whole(grid: MoqGrid, weight: Tensor) -> tuple[ShardGroups, Levels]:
    share = ShardGroups.of_box(grid.groups, Box.whole(weight.shape))
    fitting = grid.fit(
        lambda: ((patch.view(weight).float(), patch.groups) for patch in share.patches(weight.device)),
        grid.groups.count,
        weight.device,
    )
    try:
        while True:
            next(fitting)  # no other rank has a part
    except StopIteration as done:
        return share, done.value


def _codes(grid: MoqGrid, weight: Tensor) -> tuple[Tensor, Levels]:
    """From zero up, in the weight's shape."""
    share, levels = _fit_whole(grid, weight := weight.contiguous())
    codes = torch.empty_like(weight, dtype=torch.int32)
    for patch in share.patches(weight.device):
        multiples = grid.multiples(patch.view(weight).float(), patch, levels)
        multiples -= -(1 << grid.bits - 1) if levels.lowest is None else levels.lowest[patch.groups]
        patch.view(codes).copy_(multiples / 2 if grid.bits == 1 else multiples)
    return codes, levels


def _as_matrix(grid: MoqGrid, entry: PackedSpec, fetch: Callable[[], Tensor]) -> Packed:
    codes, levels = _codes(grid, fetch())
    outputs, inputs = entry.shape
    rows = torch.arange(outputs, device=codes.device)[:, None]
    columns = torch.arange(0, inputs, entry.format.group_size, device=codes.device)
    in_order = grid.groups.transposed == entry.transposed
    groups = grid.groups.of(rows * inputs + columns if in_order else columns * outputs + rows)
    zeros = None if levels.lowest is None else (-levels.lowest[groups]).to(torch.uint8)
    stream = pack(codes.T.contiguous() if entry.transposed else codes, grid.bits)
    return Packed(entry.format, inputs, stream, levels.step[groups].half(), zeros).map(Tensor.cpu)


def _as_runs(grid: MoqGrid, fetch: Callable[[], Tensor]) -> dict[str, Tensor]:
    codes, levels = _codes(grid, fetch())
    scales = levels.step.half() if grid.bits <= HALF_STEP_BITS else levels.step
    parts = {"codes": pack_stream(codes.cpu(), grid.bits), "scales": scales.cpu()}
    return parts if levels.lowest is None else parts | {"zeros": (-levels.lowest).int().cpu()}
