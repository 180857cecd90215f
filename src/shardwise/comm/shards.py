"""Where ZeRO's shards lie in a whole tensor. The engine and `zero.Init` both cut and all-gather by it."""

import math

import torch

from shardwise.comm.transports.base import Gather, chunk_of
from shardwise.layout import Layout


class RowShards:
    """Of a sharded layout, as one rank sees it. Whole rows are adjacent in memory, so each shard is one stretch."""

    def __init__(self, layout: Layout, rank: int) -> None:
        mesh, axes = layout.mesh, layout.splits[-1].axes
        self.chunk = math.prod(layout.shard_shape(mesh.member(rank, 0, *axes)))  # the last ranks may have less
        self._index = mesh.index(rank, *axes)

    def own(self, whole: torch.Tensor) -> torch.Tensor:
        """This rank's shard, flat. Of a contiguous tensor it is a view."""
        return chunk_of(whole.reshape(-1), self.chunk, self._index)

    def gather_into(self, whole: torch.Tensor, own: torch.Tensor) -> Gather:
        return Gather(own, whole, self.chunk)
