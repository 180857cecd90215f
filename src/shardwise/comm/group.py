"""The collectives among the ranks that share one copy of a model. Each first checks that all of them are at it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch

from shardwise.comm.lockstep import Lockstep
from shardwise.comm.transports.base import ReduceOp, Transport
from shardwise.errors import RankError, UsageError
from shardwise.layout import Cut

_KINDS = {"sum": 1, "max": 2, "join": 3, "broadcast": 4}


class Group:
    def __init__(self, transport: Transport, host: Transport, lockstep: Lockstep) -> None:
        self.rank, self.size = transport.rank, transport.size
        self.host, self._transport, self._lockstep = host, transport, lockstep

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise UsageError("A tensor-parallel model cannot be pickled: each rank has only a part. Export it.")

    def same(self, digest: int) -> bool:
        """Whether all ranks give this number."""
        return self._lockstep.agree(self.host, digest)

    def all_reduce(self, tensor: torch.Tensor, op: ReduceOp = "sum") -> None:
        """In place, on a contiguous tensor. Every rank gets the same bits."""
        self._agree(op, tensor)
        with self._lockstep.committed():
            self._transport.all_reduce(tensor, op)

    @contextmanager
    def native_sums(self) -> Iterator[tuple[int | None, Callable[[torch.Tensor], None]]]:
        """For a series of sums that the ranks have agreed on: the transport's `channel` and its `finish_sum`."""
        with self._lockstep.committed():
            yield self._transport.channel(), self._transport.finish_sum

    def broadcast_on_host(self, tensor: torch.Tensor) -> None:
        """Overwrites a contiguous CPU tensor with the first rank's."""
        self._agree("broadcast", tensor)
        with self._lockstep.committed():
            self.host.broadcast(tensor, 0)

    def join(self, local: torch.Tensor, cut: Cut, dim: int) -> torch.Tensor:
        """A new, whole tensor from the ranks' stretches along `dim`. `local` may have its padding or lack it."""
        longest = max(cut.local_size(self.size, rank) for rank in range(self.size))
        padded = _lengthened(local.detach(), dim, longest).contiguous()
        self._agree("join", padded)
        with self._lockstep.committed():
            stacked = self._transport.stack(padded)
        whole = local.new_empty(_resized(local.shape, dim, cut.size))
        for rank, theirs in enumerate(stacked):
            for start, offset, length, primary in cut.stretches(self.size, rank):
                if primary:
                    whole.narrow(dim, start, length).copy_(theirs.narrow(dim, offset, length))
        return whole

    def own(self, whole: torch.Tensor, cut: Cut, dim: int, padded: bool = True) -> torch.Tensor:
        """A copy of this rank's stretches of a whole tensor. No communication."""
        spans = cut.spans(self.size, self.rank)
        local = torch.cat([whole.narrow(dim, start, stop - start) for start, stop, _ in spans], dim)
        return _lengthened(local, dim, cut.local_size(self.size, self.rank)) if padded else local

    def _agree(self, kind: str, tensor: torch.Tensor) -> None:
        if not self.same(tensor.nbytes * 8 + _KINDS[kind]):
            raise RankError(
                f"The ranks of a tensor-parallel group took different paths: this one is at a {kind} of shape "
                f"{tuple(tensor.shape)}, and another is not. They must make the same calls on the model and on its "
                "logits, with the same inputs."
            )


def _resized(shape: torch.Size, dim: int, length: int) -> list[int]:
    resized = list(shape)
    resized[dim] = length
    return resized


def _lengthened(tensor: torch.Tensor, dim: int, length: int) -> torch.Tensor:
    missing = length - tensor.shape[dim]
    return torch.cat([tensor, tensor.new_zeros(_resized(tensor.shape, dim, missing))], dim) if missing else tensor
