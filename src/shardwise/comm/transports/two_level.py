"""The transport of a group of CPU ranks that spans hosts: shared memory within a host, and gloo between hosts.

A shard goes to one rank of each other host, which passes it on to the rest. A host's terms of a sum are added up
before they leave it. So each byte crosses the network once for each host, not once for each rank.
"""

import functools
import itertools
from collections.abc import Sequence

import torch

from shardwise.comm.buffers import Spec, Staging, carve, packed_size
from shardwise.comm.transports.background import Background
from shardwise.comm.transports.base import Gather, Messages, Reduce, ReduceOp, Transport, Work, as_bytes, chunk_of
from shardwise.comm.transports.process_group import PointToPoint
from shardwise.kernels import sum_into, wide_dtype


class TwoLevel(Transport):
    name = "shared memory and gloo"
    overlaps = True

    def __init__(
        self, hosts: Sequence[range], local: Transport, network: PointToPoint, leaders: Transport | None
    ) -> None:
        """`hosts` has each host's ranks. `leaders` joins the first rank of each, and is None on the others."""
        super().__init__(network.rank, network.size)
        self._hosts, self._local, self._network, self._leaders = hosts, local, network, leaders
        (self._here,) = (host for host in hosts if self.rank in host)
        others = [host for host in hosts if host != self._here]
        # This host's ranks deal with another's in bands of their own number: the n-th here with the n-th of a band.
        self._bands = [host[first : first + local.size] for host in others for first in range(0, len(host), local.size)]
        self._clients = [band[local.rank] for band in self._bands if local.rank < len(band)]
        self._agents = [host[local.rank % len(host)] for host in others]  # those for which this rank is a client
        self._staging = Staging(torch.device("cpu"))
        # Ranks wait at different moments, and each needs its host's other ranks for the second level.
        self._background = Background()

    def all_gather(self, items: Sequence[Gather]) -> Work:
        return self._background.start(functools.partial(self._gather, items))

    def reduce_scatter(self, items: Sequence[Reduce], scale: float) -> Work:
        return self._background.start(functools.partial(self._reduce, items, scale))

    def all_to_all(self, sent: Messages, received: Messages) -> Work:
        return self._background.start(functools.partial(self._trade, sent, received))

    def all_reduce(self, tensor: torch.Tensor, op: ReduceOp = "sum") -> None:
        self._background.drain()
        self._local.all_reduce(tensor, op)
        if self._leaders is not None:
            self._leaders.all_reduce(tensor, op)
        self._local.broadcast(tensor, 0)

    def broadcast(self, tensor: torch.Tensor, source: int) -> None:
        self._background.drain()
        if source in self._here:
            self._local.broadcast(tensor, self._here.index(source))
        if self._leaders is not None:
            self._leaders.broadcast(tensor, next(number for number, host in enumerate(self._hosts) if source in host))
        if source not in self._here:
            self._local.broadcast(tensor, 0)

    def _gather(self, items: Sequence[Gather]) -> None:
        flats = [(as_bytes(shard), as_bytes(whole), chunk * whole.itemsize) for shard, whole, chunk in items]
        crossing = self._network.post(
            [(shard, agent) for shard, _, _ in flats for agent in self._agents],
            [(chunk_of(whole, chunk, client), client) for _, whole, chunk in flats for client in self._clients],
        )
        self._local.all_gather([Gather(shard, _span(whole, chunk, self._here), chunk) for shard, whole, chunk in flats])
        crossing.wait()
        for (_, whole, chunk), band in itertools.product(flats, self._bands):
            span = _span(whole, chunk, band)
            self._local.all_gather([Gather(chunk_of(span, chunk, self._local.rank), span, chunk)])

    def _reduce(self, items: Sequence[Reduce], scale: float) -> None:
        sends, receives, inboxes = [], [], []
        for item, (sums, outboxes, inbox) in zip(items, self._scratch(items), strict=True):
            for band, outbox in zip(self._bands, outboxes, strict=True):
                length = max(0, min(item.chunk, _length(item, band) - self._local.rank * item.chunk))
                total = outbox[:length] if outbox.dtype == wide_dtype(item.dtype) else sums[:length]
                self._add_here(item._replace(shard=total, accumulate=False), band, scale)
                if length:
                    sends.append((as_bytes(outbox[:length].copy_(total)), band[self._local.rank]))
            receives += [(as_bytes(row), agent) for row, agent in zip(inbox, self._agents, strict=True)]
            inboxes.append(inbox)
        crossing = self._network.post(sends, receives)
        for item in items:
            self._add_here(item, self._here, scale)
        crossing.wait()
        for item, inbox in zip(items, inboxes, strict=True):
            sum_into(item.shard, list(inbox), 1.0, True)

    def _trade(self, sent: Messages, received: Messages) -> None:
        """No two ranks get the same message, so there is nothing to pass on."""
        away = [rank for rank in range(self.size) if rank not in self._here]
        sends, receives = sent.each(), received.each()
        crossing = self._network.post([(sends[rank], rank) for rank in away], [(receives[rank], rank) for rank in away])
        self._local.all_to_all(_among(sent, self._here), _among(received, self._here))
        crossing.wait()

    def _add_here(self, item: Reduce, ranks: range, scale: float) -> None:
        """This host's terms for the shards of `ranks`."""
        whole = None if item.whole is None else _span(item.whole.view(-1), item.chunk, ranks)
        self._local.reduce_scatter([item._replace(whole=whole, numel=_length(item, ranks))], scale)

    def _scratch(self, items: Sequence[Reduce]) -> list[list[torch.Tensor]]:
        """For each item: room for a sum before it is rounded, for what goes to each band, and for each agent's sum."""
        specs: list[Spec] = []
        for item in items:
            wide = wide_dtype(item.dtype)
            sent = item.dtype if item.may_round else wide
            specs += [((item.chunk * (sent != wide),), wide), ((len(self._bands), item.chunk), sent)]
            specs.append(((len(self._agents), item.shard.numel()), sent))
        tensors = carve(self._staging.acquire(packed_size(specs)), specs)
        return [tensors[first : first + 3] for first in range(0, len(tensors), 3)]


def _among(messages: Messages, ranks: range) -> Messages:
    lengths = messages.lengths[ranks.start : ranks.stop]
    return Messages(messages.data.narrow(0, sum(messages.lengths[: ranks.start]), sum(lengths)), lengths)


def _span(flat: torch.Tensor, chunk: int, ranks: range) -> torch.Tensor:
    return flat[ranks.start * chunk : ranks.stop * chunk]


def _length(item: Reduce, ranks: range) -> int:
    return max(0, min(item.numel, ranks.stop * item.chunk) - ranks.start * item.chunk)
