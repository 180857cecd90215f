"""A tensor-parallel group whose ranks are threads of one process. It is for checking a split, not for speed."""

import functools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch

from shardwise.comm.group import Group
from shardwise.comm.transports.base import ReduceOp
from shardwise.errors import RankError

T = TypeVar("T")


class _Seat:
    """A rank's place at a table where all show a value: as much of a transport and of `Partners` as a group uses."""

    def __init__(self, rank: int, table: list[Any], barrier: threading.Barrier) -> None:
        self.rank, self.size, self._table, self._barrier = rank, len(table), table, barrier
        self.host, self.is_covered, self.users = self, False, set[Group]()

    def _exchange(self, value: Any, combine: Callable[[list[Any]], T]) -> T:
        self._table[self.rank] = value
        self._barrier.wait()
        result = combine(self._table)
        self._barrier.wait()
        return result

    def agree(self, value: int | None) -> list[Any]:
        return self._exchange(value, list)

    def committed(self) -> AbstractContextManager[None]:
        return nullcontext()

    def stack(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._exchange(tensor.detach(), torch.stack)

    def all_reduce(self, tensor: torch.Tensor, op: ReduceOp = "sum") -> None:
        tensor.detach().copy_(functools.reduce(torch.add if op == "sum" else torch.maximum, self.stack(tensor)))

    def broadcast(self, tensor: torch.Tensor, source: int) -> None:
        tensor.detach().copy_(self.stack(tensor)[source])


def run_as_threads(size: int, work: Callable[[Group], T]) -> list[T]:
    """Each rank's result. When one fails, the others stop at their next collective, and its exception is raised."""
    table: list[Any] = [None] * size
    barrier, results, failures = threading.Barrier(size), {}, []

    def run(rank: int) -> None:
        seat: Any = _Seat(rank, table, barrier)
        try:
            # A device's one backward thread would wait in the first rank's collective for ever.
            with torch.autograd.set_multithreading_enabled(False):
                results[rank] = work(Group(seat, seat))
            if set(seat.agree(None)) != {None}:
                raise RankError(f"Tensor rank {rank} finished while another was still at a collective.")
        except BaseException as error:
            failures.append(error)
            barrier.abort()

    threads = [threading.Thread(target=run, args=(rank,), daemon=True) for rank in range(size)]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        barrier.abort()
    if failures:
        raise failures[0]
    return [results[rank] for rank in range(size)]
