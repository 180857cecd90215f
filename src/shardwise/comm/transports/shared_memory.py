"""The transport between the CPU ranks of one host. `kernels/csrc/channel.c` has the protocol."""

import ctypes
import functools
import mmap
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch

from shardwise.comm.peers import Peers
from shardwise.comm.transports.base import (
    Alone,
    Gather,
    Messages,
    Reduce,
    ReduceOp,
    Transport,
    Work,
    as_bytes,
    chunk_of,
)
from shardwise.kernels import native, wide_dtype

_DONE = -1
_MAILBOX_BYTES = 512 << 10  # small enough to stay in the cache between a rank's write and its peers' reads
_SMALL_BYTES = 16 << 10  # below this, or on two ranks, one round with all the data beats two rounds with a share of it


class SharedMemory(Transport):
    name = "shared memory"

    def __init__(self, library: ctypes.CDLL, segment: mmap.mmap, ranks: Sequence[int], peers: Peers) -> None:
        super().__init__(ranks.index(peers.rank), len(ranks))
        self._library, self._ranks, self._peers = library, ranks, peers
        self._segment = ctypes.c_char.from_buffer(segment)
        self._state = native.Channel(ctypes.addressof(self._segment), _MAILBOX_BYTES, 0, self.rank, self.size)
        self._channel = ctypes.addressof(self._state)

    @classmethod
    def connect(cls, ranks: Sequence[int], peers: Peers, network: Transport) -> Transport | None:
        """Collective over `network`, a group of which `ranks` are those on this host. None, on all its ranks, if any of
        them cannot share memory.

        The segment is a file with no name, which the kernel frees with its last process, however that ends.
        It does not count against the size of /dev/shm.
        """
        library = native.library()
        usable = hasattr(library, "sw_all_gather") and 1 < len(ranks) <= native.MAX_RANKS
        size = library.sw_channel_bytes(len(ranks), _MAILBOX_BYTES) if library and usable else 0
        descriptor, segment = -1, None
        if size and peers.rank == ranks[0]:
            with suppress(OSError, AttributeError):
                descriptor = os.memfd_create("shardwise")
                os.posix_fallocate(descriptor, 0, size)  # fail here, rather than with SIGBUS at the first write
        offered = dict(network.stack(torch.tensor([peers.rank, descriptor], device="cpu")).tolist())[ranks[0]]
        if size and offered >= 0:
            with suppress(OSError, ValueError), open(f"/proc/{peers.pid(ranks[0])}/fd/{offered}", "r+b") as file:
                segment = mmap.mmap(file.fileno(), size)
        everyone_mapped, _ = network.extremes(segment is not None or len(ranks) == 1)
        if descriptor >= 0:
            os.close(descriptor)
        if not everyone_mapped:
            return None
        return cls(library, segment, ranks, peers) if library and segment else Alone()

    def all_gather(self, items: Sequence[Gather]) -> Work:
        for shard, whole, chunk in items:
            self._check(whole, whole.dtype, whole.numel())
            self._check(shard, whole.dtype, self._own_length(whole.numel(), chunk))
            self._run(
                self._library.sw_all_gather, shard.data_ptr(), whole.data_ptr(), whole.nbytes, chunk * whole.itemsize
            )
        return Work()

    def reduce_scatter(self, items: Sequence[Reduce], scale: float) -> Work:
        for whole, shard, chunk, numel, dtype, accumulate, _ in items:
            if whole is not None:
                self._check(whole, dtype, numel)
            self._check(shard, wide_dtype(dtype), self._own_length(numel, chunk))
            if dtype.is_complex:
                numel, chunk, dtype = 2 * numel, 2 * chunk, dtype.to_real()
            source, code = None if whole is None else whole.data_ptr(), native.DTYPE_CODES[dtype]
            self._run(self._library.sw_reduce_scatter, source, shard.data_ptr(), numel, chunk, code, scale, accumulate)
        return Work()

    def all_to_all(self, sent: Messages, received: Messages) -> Work:
        arguments: list[Any] = []
        for data, lengths in sent, received:
            self._check(data, torch.uint8, sum(lengths))
            arguments += [data.data_ptr(), (ctypes.c_int64 * self.size)(*lengths)]
        self._run(self._library.sw_all_to_all, *arguments)
        return Work()

    def all_reduce(self, tensor: torch.Tensor, op: ReduceOp = "sum") -> None:
        code = native.DTYPE_CODES.get(tensor.dtype) if op == "sum" else None
        if code is not None and (self.size == 2 or tensor.nbytes <= _SMALL_BYTES):
            self._check(tensor, tensor.dtype, tensor.numel())
            self._run(self._library.sw_all_reduce, tensor.data_ptr(), tensor.numel(), code)
            return
        tensor = tensor.detach()
        if code is None:
            stacked = self.stack(tensor)
            tensor.copy_(stacked.sum(0) if op == "sum" else stacked.amax(0))
            return
        chunk = -(-tensor.numel() // self.size)
        own = chunk_of(tensor.view(-1), chunk, self.rank)
        total = torch.empty_like(own, dtype=wide_dtype(own.dtype))
        self.reduce_scatter([Reduce(tensor, total, chunk, tensor.numel(), tensor.dtype)], 1.0)
        self.all_gather([Gather(own.copy_(total), tensor, chunk)])

    def channel(self) -> int:
        self._peers.check_unbroken()
        return self._channel

    def finish_sum(self, tensor: torch.Tensor) -> None:
        self._check(tensor, torch.float32, tensor.numel())
        self._run(self._library.sw_all_reduce, tensor.data_ptr(), tensor.numel(), native.DTYPE_CODES[torch.float32])

    def broadcast(self, tensor: torch.Tensor, source: int) -> None:
        for block in as_bytes(tensor).split(_MAILBOX_BYTES):
            block.copy_(self.stack(block)[source])

    def exchange(self, *values: int) -> list[list[int]]:
        width = len(values)
        own, table = (ctypes.c_int64 * width)(*values), (ctypes.c_int64 * (width * self.size))()
        self._run(self._library.sw_all_gather, own, table, 8 * len(table), 8 * width)
        return [table[first : first + width] for first in range(0, len(table), width)]

    def _own_length(self, numel: int, chunk: int) -> int:
        return max(0, min(chunk, numel - self.rank * chunk))

    @staticmethod
    def _check(tensor: torch.Tensor, dtype: torch.dtype, numel: int) -> None:
        if not native.is_plain(tensor, dtype, numel):
            raise ValueError(f"expected {numel} contiguous {dtype} values, got {tensor.dtype} {tuple(tensor.shape)}")

    def _run(self, collective: Callable[..., int], *arguments: Any) -> None:
        self._peers.check_unbroken()
        try:
            if collective(self._channel, *arguments) != _DONE:
                with self._peers.waiting:
                    self._wait(functools.partial(collective, self._channel, *arguments))
        except KeyboardInterrupt:
            self._peers.mark_broken("A collective call was interrupted, so the ranks are out of step. Start again.")
            raise

    def _wait(self, go_on: Callable[[], int]) -> None:
        waiting_in, since = None, 0.0
        while (late := go_on()) != _DONE:
            if waiting_in != self._state.round:
                waiting_in, since = self._state.round, time.monotonic()
            self._peers.check_unbroken()
            peer, waited = self._ranks[late], time.monotonic() - since
            if self._peers.has_ended(peer) or (waited > 1 and self._peers.has_given_up(peer)):
                if go_on() == _DONE:  # it arrived just before it ended
                    return
                raise self._peers.lost()
            if waited > self._peers.timeout:
                raise self._peers.lost(late=peer)
