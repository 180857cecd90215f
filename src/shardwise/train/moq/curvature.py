"""Curvature on an engine's weights: for `shardwise.curvature`, and of a training step's own loss for MoQ.

Each data rank differentiates its own loss twice, and only results are averaged: a block's product, or a probe's few
numbers. So the ranks' graphs may differ. At stage 3 both passes gather the weights a unit at a time, as training does.
"""

import itertools
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.comm.functional import all_reduce
from shardwise.errors import UsageError
from shardwise.layout import EXPERT, REPLICA, SEQUENCE, SHARDING
from shardwise.quant.calibrated.batches import InputBatch
from shardwise.quant.curvature.fisher import Draw, draw_labels, fisher_sample
from shardwise.quant.curvature.hessian import Hessian
from shardwise.quant.curvature.lanczos import top_eigenvalue
from shardwise.quant.curvature.modes import twice_differentiable
from shardwise.quant.curvature.weights import Holder, LogicalParam
from shardwise.train.zero.state import Zero


class ShardedWeights(Holder):
    def __init__(self, zero: Zero) -> None:
        self._zero, self._mesh = zero, zero.mesh
        self.data_rank = zero.mesh.data_rank
        self._weights, self._groups = {}, {each.name: each.groups for each in zero.params.values()}

    def _describe(self, param: Tensor) -> LogicalParam:
        sharded = self._zero.params.get(id(param))
        if sharded is None:
            raise UsageError("A parameter was added to this model after initialize. Freeze it, or initialize again.")
        local = sharded.layout.unsharded
        # Each rank with tokens of its own has all of it, and counts it.
        pieces = local.pieces(local.mesh.member(sharded.rank, 0, REPLICA, *SHARDING))
        return LogicalParam(sharded.name, sharded.leaf, local.shape, pieces, sharded.mesh.size(EXPERT))

    def together(self, label: str) -> AbstractContextManager[None]:
        return self._mesh.together(label)

    def agree(self, label: str) -> None:
        self._mesh.barrier(label)

    def saving(self) -> AbstractContextManager[None]:
        stage3 = self._zero.stage3
        return nullcontext() if stage3 is None else stage3.saving()

    def average(self, vector: Tensor, parts: Mapping[LogicalParam, Tensor]) -> None:
        self._mesh.barrier("a Hessian-vector product")
        runs = itertools.groupby(parts, lambda weight: self._groups[weight.name])  # neighbours are summed as one
        sizes = [(groups, sum(parts[weight].numel() for weight in run)) for groups, run in runs]
        with self._mesh.lockstep.committed():
            for (groups, _), part in zip(sizes, vector.split([size for _, size in sizes]), strict=True):
                if part.numel():
                    groups.shards.all_reduce(part)
                    groups.replicas.transport.all_reduce(part)
                part /= groups.summed_over

    def squared_length(self, weight: LogicalParam, gradient: Tensor) -> Tensor:
        """A batch's gradient is the mean over its sequence ranks, which may each have other experts."""
        group = self._mesh.group(SEQUENCE)
        if weight.spread > 1:
            return weight.dot(gradient, gradient) / group.size
        gradient = all_reduce(gradient, group) / group.size if group.size > 1 else gradient
        return weight.dot(gradient, gradient)

    def reduce(self, shares: Tensor) -> Tensor:
        return self._mesh.all_reduce(shares) / self._mesh.param_groups.summed_over


class LossRecorder:
    """Measures the sum of `weight * loss` over a step's micro-batches, averaged over the data ranks.

    Each forward pass runs in `recording`, each unscaled loss goes to `add`, and each backward pass retains its graph.
    `top_eigenvalues` comes before any weight changes. It leaves gradients alone, so they may be reduced or not.
    """

    def __init__(self, zero: Zero, model: nn.Module | None = None) -> None:
        """`model` is needed to switch a transformers model from flash or flex attention for the recording."""
        self._zero, self._model = zero, model
        self._losses: list[tuple[Tensor, float]] = []
        self._draws: list[Draw] = []
        self._last_draw: Draw | None = None  # counts only once a loss follows, whose backward pass keeps the graph

    def recording(self) -> AbstractContextManager[None]:
        """Around a forward pass. It runs with math attention, uncompiled, and keeps what checkpointing would drop."""
        return twice_differentiable(self._model)

    def draw(self, call: InputBatch, output: Any, seed: int) -> None:
        """After a forward pass, for the Fisher measure."""
        assert self._model is not None
        generator = torch.Generator().manual_seed(hash((seed, self._zero.mesh.data_rank, len(self._draws))))
        self._last_draw = draw_labels(self._model, call, output, generator)

    def add(self, loss: Tensor, weight: float) -> None:
        self._losses.append((loss, weight))
        if self._last_draw is not None:
            self._draws.append(self._last_draw)
        self._last_draw = None

    def clear(self) -> None:
        self._losses, self._draws, self._last_draw = [], [], None

    def fisher(self, blocks: Mapping[str, nn.Module]) -> dict[str, float]:
        """Collective. The mean eigenvalues of the Fisher matrix, the same on all ranks."""
        draws, holder = self._draws, ShardedWeights(self._zero)
        self.clear()
        with holder.together("measuring curvature"):
            return fisher_sample(holder, draws, {name: holder.weights_of(block) for name, block in blocks.items()})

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
