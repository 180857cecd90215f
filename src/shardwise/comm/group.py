"""The collectives with which a model computes, along some axes of the mesh. Each first checks that all are at it."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Self

import torch

from shardwise.comm.partners import Partners
from shardwise.comm.transports.base import Messages, ReduceOp, Transport, as_bytes
from shardwise.errors import RankError, UsageError
from shardwise.layout import Cut

_KINDS = {"sum": 1, "max": 2, "gather": 3, "broadcast": 4, "all-to-all": 5}


class Group:
    by_number: ClassVar[weakref.WeakValueDictionary[int, Group]] = weakref.WeakValueDictionary()  # for compiled code
    _numbers = itertools.count()

    def __init__(self, transport: Transport, partners: Partners, groups: Sequence[Sequence[int]] = ()) -> None:
        """`groups` are those of its kind that lie among the partners, by their places there."""
        self.rank, self.size, self.number = transport.rank, transport.size, next(self._numbers)
        self.partners, self._transport, self._groups = partners, transport, groups
        self.by_number[self.number] = self
        partners.users.add(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise UsageError("A tensor-parallel model cannot be pickled: each rank has only a part. Export it.")

    def same(self, digest: int) -> bool:
        """Whether all partners give this number."""
        return len(set(self.partners.agree(digest))) == 1

    def all_reduce(self, tensor: torch.Tensor, op: ReduceOp = "sum") -> None:
        """In place, on a contiguous tensor. Every rank gets the same bits."""
        self._agree(op, tensor.shape, tensor.nbytes)
        with self.partners.committed():
            self._transport.all_reduce(tensor, op)

    @contextmanager
    def native_sums(self) -> Iterator[tuple[int | None, Callable[[torch.Tensor], None]]]:
        """For a series of sums that the ranks have agreed on: the transport's `channel` and its `finish_sum`."""
        with self.partners.committed():
            yield self._transport.channel(), self._transport.finish_sum

    def broadcast_on_host(self, tensor: torch.Tensor) -> None:
        """Overwrites a contiguous CPU tensor with the first partner's."""
        self._agree("broadcast", tensor.shape, tensor.nbytes)
        with self.partners.committed():
            self.partners.host.broadcast(tensor, 0)

    def all_gather(self, local: torch.Tensor, cut: Cut, dim: int) -> torch.Tensor:
        """A new, whole tensor from the ranks' stretches along `dim`. `local` may have its padding or lack it."""
        longest = max(cut.local_size(self.size, rank) for rank in range(self.size))
        padded = _lengthened(local.detach(), dim, longest).contiguous()
        self._agree("gather", padded.shape, padded.nbytes)
        with self.partners.committed():
            stacked = self._transport.stack(padded)
        whole = local.new_empty(_resized(local.shape, dim, cut.size))
        for rank, theirs in enumerate(stacked):
            for start, offset, length, primary in cut.stretches(self.size, rank):
                if primary:
                    whole.narrow(dim, start, length).copy_(theirs.narrow(dim, offset, length))
        return whole

    def stack(self, own: torch.Tensor, tag: int) -> torch.Tensor:
        """Every rank's tensor, once they have all given the same `tag`."""
        self._agree("gather", own.shape, own.nbytes, tag)
        with self.partners.committed():
            return self._transport.stack(own)

    def local_part(self, whole: torch.Tensor, cut: Cut, dim: int, padded: bool = True) -> torch.Tensor:
        """A copy of this rank's stretches of a whole tensor. No communication."""
        spans = cut.spans(self.size, self.rank)
        local = torch.cat([whole.narrow(dim, start, stop - start) for start, stop, _ in spans], dim)
        return _lengthened(local, dim, cut.local_size(self.size, self.rank)) if padded else local

    def all_to_all(
        self, tensor: torch.Tensor, sent: Sequence[int], received: Sequence[int], tag: int = 0
    ) -> torch.Tensor:
        """Sends each rank so many of the rows, in order, and returns those that the ranks send to this one."""
        if {len(sent), len(received)} != {self.size} or min(*sent, *received) < 0 or sum(sent) != len(tensor):
            raise UsageError(f"Cannot trade {len(tensor)} rows among {self.size} ranks as {sent} for {received}.")
        tensor, row = tensor.detach().contiguous(), math.prod(tensor.shape[1:]) * tensor.itemsize
        result = tensor.new_empty(sum(received), *tensor.shape[1:])
        self._agree("all-to-all", tensor.shape, row, tag)
        with self.partners.committed():
            self._transport.all_to_all(
                Messages(as_bytes(tensor), [rows * row for rows in sent]),
                Messages(as_bytes(result), [rows * row for rows in received]),
            ).wait()
        return result

    def _agree(self, kind: str, shape: torch.Size, size: int, tag: int = 0) -> None:
        # Partners along another axis may have other sizes, and are held only to the kind.
        signature = _KINDS[kind] + 8 * (hash((size, tag)) % (1 << 58))
        if self.partners.is_covered:
            self.partners.note(signature if self.size == self.partners.size else _KINDS[kind])
            return
        if not (self._same_in_each_group(signature) if len(self._groups) > 1 else self.same(signature)):
            raise RankError(
                f"The ranks of a group took different paths: this one is at a {kind} of shape {tuple(shape)}, and "
                "another is not. Ranks that split a model's layers, tokens or experts must make the same calls on it "
                "and on its outputs."
            )

    def _same_in_each_group(self, signature: int) -> bool:
        posted = self.partners.agree(signature)
        kinds, groups = {each % 8 for each in posted}, ({posted[place] for place in group} for group in self._groups)
        return len(kinds) == 1 and all(len(group) == 1 for group in groups)


def _resized(shape: torch.Size, dim: int, length: int) -> list[int]:
    resized = list(shape)
    resized[dim] = length
    return resized


def _lengthened(tensor: torch.Tensor, dim: int, length: int) -> torch.Tensor:
    missing = length - tensor.shape[dim]
    return torch.cat([tensor, tensor.new_zeros(_resized(tensor.shape, dim, missing))], dim) if missing else tensor
