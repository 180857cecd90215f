"""What every way of moving tensors between ranks offers, and the trivial way for a group of one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import torch

from shardwise.comm.buffers import Spec
from shardwise.kernels import sum_into

ReduceOp = Literal["sum", "max"]


class Gather(NamedTuple):
    """Rank r's `shard` goes to elements `r * chunk` onward of every rank's `whole`, where it may already lie."""

    shard: torch.Tensor
    whole: torch.Tensor
    chunk: int


class Reduce(NamedTuple):
    """Rank r's `shard` gets elements `r * chunk` onward of the sum of all ranks' `whole`, in `wide_dtype(dtype)`."""

    whole: torch.Tensor | None  # None counts as zeros
    shard: torch.Tensor
    chunk: int
    numel: int
    dtype: torch.dtype
    accumulate: bool = False
    may_round: bool = False  # lets a transport add up in `dtype`, where that halves its traffic


class Messages(NamedTuple):
    """One for each rank, back to back in `data`. Both ends must know a message's length."""

    data: torch.Tensor  # bytes
    lengths: Sequence[int]

    def each(self) -> Sequence[torch.Tensor]:
        return self.data.split(list(self.lengths))


class Work:
    """A collective in flight. Until `wait` returns, its inputs must stay as they are and its outputs hold anything."""

    def __init__(self, finish: Callable[[], None] | None = None) -> None:
        self._finish = finish

    @classmethod
    def of(cls, works: Sequence[Work]) -> Work:
        def finish() -> None:
            for work in works:
                work.wait()

        return works[0] if len(works) == 1 else cls(finish)

    def wait(self) -> None:
        finish, self._finish = self._finish, None
        if finish is not None:
            finish()


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().view(-1)
    return flat.as_strided((len(flat),), (1,)).view(torch.uint8)  # a single element may carry any stride


def chunk_of(flat: torch.Tensor, chunk: int, rank: int) -> torch.Tensor:
    return flat[rank * chunk : (rank + 1) * chunk]


class Transport(ABC):
    """The collectives of one group of ranks, on contiguous tensors. Every rank makes the same calls in one order."""

    name: str
    overlaps = False  # whether a collective makes progress while the caller computes

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size

    @staticmethod
    def gather_staging(ranks: int, chunks: Sequence[Spec]) -> int:
        """The bytes of scratch memory that an all-gather holds in flight. A chunk is one rank's part of an item."""
        return 0

    @staticmethod
    def reduce_staging(ranks: int, chunks: Sequence[Spec]) -> int:
        """The same for a reduce-scatter, whose chunks have the dtypes in which they travel."""
        return 0

    @abstractmethod
    def all_gather(self, items: Sequence[Gather]) -> Work: ...

    @abstractmethod
    def reduce_scatter(self, items: Sequence[Reduce], scale: float) -> Work: ...

    @abstractmethod
    def all_to_all(self, sent: Messages, received: Messages) -> Work: ...

    @abstractmethod
    def all_reduce(self, tensor: torch.Tensor, op: ReduceOp = "sum") -> None: ...

    def channel(self) -> int | None:
        """The address through which native code may call `sw_all_reduce` itself, if there is one."""
        return None

    def finish_sum(self, tensor: torch.Tensor) -> None:
        """Completes a sum of fp32 values that native code began on the channel, or without one could not begin."""
        self.all_reduce(tensor)

    @abstractmethod
    def broadcast(self, tensor: torch.Tensor, source: int) -> None: ...

    def exchange(self, *values: int) -> list[list[int]]:
        """Every rank's integers. For transports on the host."""
        table = torch.zeros(self.size, len(values), dtype=torch.int64, device="cpu")
        table[self.rank] = torch.tensor(values, dtype=torch.int64, device="cpu")
        self.all_reduce(table)
        return table.tolist()

    def extremes(self, value: int) -> tuple[int, int]:
        """The least and the greatest of the ranks' values."""
        values = [value for (value,) in self.exchange(value)]
        return min(values), max(values)

    def stack(self, tensor: torch.Tensor) -> torch.Tensor:
        """Every rank's tensor, along a new first dimension."""
        stacked = tensor.new_empty((self.size, *tensor.shape))
        self.all_gather([Gather(tensor, stacked, tensor.numel())]).wait()
        return stacked


class Alone(Transport):
    name = "none"

    def __init__(self) -> None:
        super().__init__(0, 1)

    def all_gather(self, items: Sequence[Gather]) -> Work:
        for shard, whole, _ in items:
            if shard.data_ptr() != whole.data_ptr():
                as_bytes(whole).copy_(as_bytes(shard))
        return Work()

    def reduce_scatter(self, items: Sequence[Reduce], scale: float) -> Work:
        for item in items:
            if item.whole is not None:
                sum_into(item.shard, [item.whole], scale, item.accumulate)
            elif not item.accumulate:
                item.shard.zero_()
        return Work()

    def all_to_all(self, sent: Messages, received: Messages) -> Work:
        received.data.copy_(sent.data)
        return Work()

    def all_reduce(self, tensor: torch.Tensor, op: ReduceOp = "sum") -> None:
        return

    def broadcast(self, tensor: torch.Tensor, source: int) -> None:
        return

    def exchange(self, *values: int) -> list[list[int]]:
        return [list(values)]
