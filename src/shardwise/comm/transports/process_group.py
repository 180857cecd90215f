"""The transports that run on a torch process group."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from shardwise.comm.buffers import Spec, Staging, carve, packed_size, sizes_of
from shardwise.comm.peers import Peers
from shardwise.comm.transports.base import Gather, Messages, Reduce, ReduceOp, Transport, Work, as_bytes, chunk_of
from shardwise.kernels import sum_into, wide_dtype
from shardwise.torch_internals import chunk_cat, foreach_add_, foreach_copy_, start_all_gather, start_reduce_scatter

_OPS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX}
_Parcels = Sequence[tuple[torch.Tensor, int]]  # bytes, and the rank at their other end


class _OnProcessGroup(Transport):
    overlaps = True

    def __init__(self, group: Any, peers: Peers, device: torch.device) -> None:
        super().__init__(group.rank(), group.size())
        self._group, self._peers, self._staging = group, peers, Staging(device)

    def all_reduce(self, tensor: torch.Tensor, op: ReduceOp = "sum") -> None:
        with self._peers.watching():
            dist.all_reduce(tensor.detach(), _OPS[op], group=self._group)

    def broadcast(self, tensor: torch.Tensor, source: int) -> None:
        with self._peers.watching():
            dist.broadcast(as_bytes(tensor), group=self._group, group_src=source)

    def _work(self, requests: Sequence[Any], then: Callable[[], None] | None = None) -> Work:
        def finish() -> None:
            with self._peers.watching():
                for request in requests:
                    request.wait()
            if then is not None:
                then()

        return Work(finish)


class PointToPoint(_OnProcessGroup):
    """Sends each shard straight to its place. Gloo's own collectives allocate, and copy several times over."""

    name = "gloo"

    @staticmethod
    def reduce_staging(ranks: int, chunks: Sequence[Spec]) -> int:
        return packed_size(_inboxes(ranks, chunks))

    def all_gather(self, items: Sequence[Gather]) -> Work:
        sends, receives = [], []
        for shard, whole, chunk in items:
            source, target, width = as_bytes(shard), as_bytes(whole), chunk * whole.itemsize
            own = chunk_of(target, width, self.rank)
            if own.data_ptr() != source.data_ptr():
                own.copy_(source)
            sends += [(source, peer) for peer in self._others()]
            receives += [(chunk_of(target, width, peer), peer) for peer in self._others()]
        return self.post(sends, receives)

    def reduce_scatter(self, items: Sequence[Reduce], scale: float) -> Work:
        specs = _inboxes(self.size, [((item.shard.numel(),), item.dtype) for item in items])
        zero_bytes = max((item.numel * item.dtype.itemsize for item in items if item.whole is None), default=0)
        specs.append(((zero_bytes,), torch.uint8))
        *inboxes, zeros = carve(self._staging.acquire(packed_size(specs)), specs)
        zeros.zero_()
        sends, receives, sums = [], [], []
        for item, inbox in zip(items, inboxes, strict=True):
            whole = zeros[: item.numel * item.dtype.itemsize].view(item.dtype) if item.whole is None else item.whole
            terms = [chunk_of(whole.view(-1), item.chunk, rank) for rank in range(self.size)]
            for peer, received in zip(self._others(), inbox, strict=True):
                sends.append((as_bytes(terms[peer]), peer))
                receives.append((as_bytes(received), peer))
                terms[peer] = received
            sums.append((item, terms))

        def add_up() -> None:
            for item, terms in sums:
                sum_into(item.shard, terms, scale, item.accumulate)

        return self.post(sends, receives, add_up)

    def all_to_all(self, sent: Messages, received: Messages) -> Work:
        sends, receives = sent.each(), received.each()
        receives[self.rank].copy_(sends[self.rank])
        others = self._others()
        return self.post([(sends[peer], peer) for peer in others], [(receives[peer], peer) for peer in others])

    def _others(self) -> list[int]:
        return [(self.rank + distance) % self.size for distance in range(1, self.size)]

    def post(self, sends: _Parcels, receives: _Parcels, then: Callable[[], None] | None = None) -> Work:
        with self._peers.watching():
            requests = [self._group.recv([tensor], peer, 0) for tensor, peer in receives if len(tensor)]
            requests += [self._group.send([tensor], peer, 0) for tensor, peer in sends if len(tensor)]
        return self._work(requests, then)


class Bucketed(_OnProcessGroup):
    """Packs the shards, padded to one length, and moves them in one collective. This is the transport for NCCL.

    The process group runs the collective on a stream of its own, after what the compute stream holds at the call.
    `wait` makes the compute stream wait for it, and does not block the host.
    """

    name = "nccl"

    @staticmethod
    def gather_staging(ranks: int, chunks: Sequence[Spec]) -> int:
        return ranks * sum(sizes_of(chunks))

    @staticmethod
    def reduce_staging(ranks: int, chunks: Sequence[Spec]) -> int:
        """A further row gets the sum."""
        return (ranks + 1) * sum(math.prod(shape) for shape, _ in chunks) * _common_dtype(chunks).itemsize

    def all_gather(self, items: Sequence[Gather]) -> Work:
        """One batched copy in, and one out. A tensor whose last shards are short takes a detour."""
        if not (items := [item for item in items if item.chunk]):
            return Work()
        widths = [item.chunk * item.whole.itemsize for item in items]
        rows = self._staging.acquire(self.size * sum(widths)).view(self.size, -1)
        shards = [as_bytes(item.shard) for item in items]
        places = rows[self.rank].split(widths)
        foreach_copy_([place[: len(shard)] for place, shard in zip(places, shards, strict=True)], shards)
        with self._peers.watching():
            request = start_all_gather(self._group, rows.view(-1), rows[self.rank])

        def unpack() -> None:
            wholes = [as_bytes(item.whole) for item in items]
            sizes = zip(wholes, (self.size * width for width in widths), strict=True)
            padded = [whole if len(whole) == size else whole.new_empty(size) for whole, size in sizes]
            torch.split_with_sizes_copy(rows, widths, 1, out=[each.view(self.size, -1) for each in padded])
            if short := [pair for pair in zip(wholes, padded, strict=True) if pair[0] is not pair[1]]:
                foreach_copy_([whole for whole, _ in short], [each[: len(whole)] for whole, each in short])

        return self._work([request], unpack)

    def reduce_scatter(self, items: Sequence[Reduce], scale: float) -> Work:
        if not (items := [item for item in items if item.chunk]):
            return Work()
        chunks = [((item.chunk,), item.dtype if item.may_round else wide_dtype(item.dtype)) for item in items]
        dtype, widths = _common_dtype(chunks), [item.chunk for item in items]
        rows = self._staging.acquire(self.reduce_staging(self.size, chunks)).view(dtype).view(self.size + 1, -1)
        given = _common_dtype([((), item.dtype) for item in items])
        chunk_cat([self._in_rows(item).to(given) for item in items], 0, self.size, out=rows[:-1])
        real = torch.view_as_real(rows).flatten(1) if dtype.is_complex else rows
        if dtype == torch.float16:  # the sum could overflow where the mean does not
            rows.mul_(scale)
            scale = 1.0
        with self._peers.watching():
            request = start_reduce_scatter(self._group, real[-1], real[:-1].view(-1))

        def unpack() -> None:
            sums = rows[-1].to(wide_dtype(dtype))
            parts = (sums if scale == 1 else sums.mul_(scale)).split(widths)
            for accumulate, write in (True, foreach_add_), (False, foreach_copy_):
                if own := [pair for pair in zip(items, parts, strict=True) if pair[0].accumulate == accumulate]:
                    totals = [
                        (part if each.dtype.is_complex else part.real)[: each.shard.numel()] for each, part in own
                    ]
                    write([item.shard.view(-1) for item, _ in own], totals)

        return self._work([request], unpack)

    def _in_rows(self, item: Reduce) -> torch.Tensor:
        """A matrix of which each rank's even share of the rows is its chunk."""
        flat = item.shard.new_zeros(item.numel, dtype=item.dtype) if item.whole is None else item.whole.view(-1)
        width = math.gcd(item.chunk, item.numel)
        if -(-item.numel // (width * self.size)) * width != item.chunk:
            flat = torch.nn.functional.pad(flat, (0, self.size * item.chunk - item.numel))
        return flat.view(-1, width)

    def all_to_all(self, sent: Messages, received: Messages) -> Work:
        with self._peers.watching():
            lengths = list(received.lengths), list(sent.lengths)
            return self._work([dist.all_to_all_single(received.data, sent.data, *lengths, self._group, async_op=True)])


def _inboxes(ranks: int, chunks: Sequence[Spec]) -> list[Spec]:
    return [((ranks - 1, *shape), dtype) for shape, dtype in chunks]


def _common_dtype(chunks: Sequence[Spec]) -> torch.dtype:
    return functools.reduce(torch.promote_types, (dtype for _, dtype in chunks))
