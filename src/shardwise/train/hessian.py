"""An engine's weights, as `quant.curvature` sees them.

Each data rank differentiates its own loss twice, and only results are averaged: a block's product, or a probe's few
numbers. So the ranks' graphs may differ. At stage 3 both passes gather the weights a unit at a time, as training does.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

from torch import Tensor

from shardwise.errors import UsageError
from shardwise.layout import DATA, REPLICA, SHARD
from shardwise.quant.curvature.weights import Holder, LogicalParam
from shardwise.train.zero.state import Zero


class ShardedWeights(Holder):
    def __init__(self, zero: Zero) -> None:
        self._zero, self._mesh = zero, zero.mesh
        self._weights = {}

    def _describe(self, param: Tensor) -> LogicalParam:
        sharded = self._zero.params.get(id(param))
        if sharded is None:
            raise UsageError("A parameter was added to this model after initialize. Freeze it, or initialize again.")
        local = sharded.layout.unsharded
        # Each data rank has all of it, and counts it.
        pieces = local.pieces(self._mesh.shape.member(sharded.rank, 0, *DATA))
        return LogicalParam(sharded.name, sharded.leaf, local.shape, pieces)

    def together(self, label: str) -> AbstractContextManager[None]:
        return self._mesh.together(label)

    def agree(self, label: str) -> None:
        self._mesh.barrier(label)

    def saving(self) -> AbstractContextManager[None]:
        stage3 = self._zero.stage3
        return nullcontext() if stage3 is None else stage3.saving()

    def average(self, vector: Tensor) -> None:
        mesh = self._mesh
        if mesh.data_size > 1:
            mesh.barrier("a Hessian-vector product")
            with mesh.lockstep.committed():
                mesh.transport(SHARD).all_reduce(vector)
                mesh.transport(REPLICA).all_reduce(vector)
            vector /= mesh.data_size

    def total(self, shares: Tensor) -> Tensor:
        return self._mesh.all_reduce(shares) / self._mesh.data_size
