"""The ranks that hold the same shard of a parameter, as under hybrid sharding."""

from collections.abc import Iterable

import torch

from shardwise.comm.buffers import Staging
from shardwise.comm.transports.base import Transport

_BUCKET_BYTES = 16 << 20  # few calls on a link with a long latency, and little memory


class Replicas:
    def __init__(self, transport: Transport, device: torch.device) -> None:
        self.rank, self.size = transport.rank, transport.size
        self.transport, self._staging = transport, Staging(device)

    def add_up(self, shards: Iterable[torch.Tensor]) -> None:
        """Sums contiguous tensors in place, wherever they lie. Every rank gets the same bits."""
        if self.size == 1:
            return
        bucket: list[torch.Tensor] = []
        size = 0
        for shard in shards:
            for block in shard.detach().view(-1).split(_BUCKET_BYTES // shard.itemsize):
                if bucket and (block.dtype != bucket[0].dtype or size + block.nbytes > _BUCKET_BYTES):
                    self._add_bucket(bucket, size)
                    bucket, size = [], 0
                bucket.append(block)
                size += block.nbytes
        self._add_bucket(bucket, size)

    def _add_bucket(self, blocks: list[torch.Tensor], size: int) -> None:
        if not size:
            return
        flat = self._staging.acquire(size).view(blocks[0].dtype)
        places = list(zip(blocks, flat.split([len(block) for block in blocks]), strict=True))
        for block, place in places:
            place.copy_(block)
        self.transport.all_reduce(torch.view_as_real(flat) if flat.is_complex() else flat)
        for block, place in places:
            block.copy_(place)
