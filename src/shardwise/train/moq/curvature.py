"""The curvature of a training step's own loss, from the graphs of its micro-batches.

The order of calls, on every rank, in a step that measures:

    for each micro-batch:
        with recorder.recording():
            loss = module(batch)             # the loss itself may also be computed after the block
        recorder.add(loss, weight)           # unscaled; weight is 1 / accumulation steps
        sharding.backward(scaled loss, retain_graph=True)
    values = recorder.top_eigenvalues(blocks, tol, max_iter)   # before any weight changes

What is measured is the sum of `weight * loss`, averaged over the data ranks. Gradients are left alone, so it may come
before or after their reduction. The graphs of all micro-batches stay in memory until then.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager

import torch
from torch import nn

from shardwise.quant.curvature.hessian import Hessian
from shardwise.quant.curvature.lanczos import top_eigenvalue
from shardwise.quant.curvature.modes import twice_differentiable
from shardwise.train.hessian import ShardedWeights
from shardwise.train.zero.state import Zero


class LossRecorder:
    def __init__(self, zero: Zero, model: nn.Module | None = None) -> None:
        """`model` is needed to switch a transformers model from flash or flex attention for the recording."""
        self._zero, self._model = zero, model
        self._losses: list[tuple[torch.Tensor, float]] = []

    def recording(self) -> AbstractContextManager[None]:
        """Around a forward pass. It runs with math attention, uncompiled, and keeps what checkpointing would drop."""
        return twice_differentiable(self._model)

    def add(self, loss: torch.Tensor, weight: float) -> None:
        self._losses.append((loss, weight))

    def clear(self) -> None:
        self._losses = []

    def top_eigenvalues(self, blocks: Mapping[str, nn.Module], tol: float, max_iter: int) -> dict[str, float]:
        """Collective. Signed, and the same on all ranks: 0 for a frozen or unused block, NaN for a non-finite one."""
        losses, self._losses = self._losses, []
        holder = ShardedWeights(self._zero)
        with holder.together("measuring curvature"):
            members = {name: holder.weights_of(block) for name, block in blocks.items()}
            with Hessian(holder, losses, members.values()) as hessian:
                return {
                    name: top_eigenvalue(hessian.block(weights), tol, max_iter).value
                    for name, weights in members.items()
                }
