"""The damage that llama.cpp does itself: it rounds a matrix's inputs to 8 bits, in groups as long as the type's blocks.

One large input coarsens all of its group. Before GPT-2's output layer, groups of 256 cost nine times the KL of 32.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.formats import UNIT, in_groups
from shardwise.ggml import GRIDS, inverses
from shardwise.quant.calibrated.damage.gradients import Pass
from shardwise.quant.calibrated.damage.hessians import vectors
from shardwise.quant.calibrated.streaming import Ranks
from shardwise.quant.targets import Target

_SIZES = sorted({UNIT, *(grid.block for grid in GRIDS)})


class InputNoise:
    """A probe of the gradient passes."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._sums = torch.zeros(len(_SIZES), dtype=torch.float32, device=target.param.device)

    def clear(self) -> None:
        self._sums.zero_()

    def watch(self, now: Pass, layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(layer, nn.Embedding) or not args or args[0].shape[-1] != self.target.shape[1]:
            return forward(*args, **kwargs)
        input = args[0] + now.anchor.to(args[0])  # its gradient is this layer's alone
        if now.index is not None and input.requires_grad:
            rows = vectors(input, now.batch)
            input.register_hook(partial(self._add, now, torch.stack([_errors(rows, size) for size in _SIZES])))
        return forward(input, *args[1:], **kwargs)

    def _add(self, now: Pass, errors: Tensor, gradient: Tensor) -> None:
        self._sums += (errors * in_groups(vectors(gradient, now.batch).square_(), UNIT).sum(2)).sum((1, 2))

    def damages(self, predictions: int, ranks: Ranks) -> dict[int, float]:
        """Collective. By the length of the groups."""
        return dict(zip(_SIZES, (ranks.sum(self._sums) / (2 * predictions)).tolist(), strict=True))


def _errors(rows: Tensor, size: int) -> Tensor:
    """The mean square in each unit, which is little to keep until the gradient comes."""
    steps = (groups := in_groups(rows, size)).abs().amax(2, keepdim=True) / 127
    errors = (groups * inverses(steps)).round_().mul_(steps).sub_(groups).flatten(1)[:, : rows.shape[1]]
    return in_groups(errors.square_(), UNIT).mean(2)
