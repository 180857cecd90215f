"""Plain tensors that stand in for stored ones while some work is done on them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from shardwise.storage.scratch import BLOCK, whole_blocks
from shardwise.train.offload.loans import Loan, Request, Span
from shardwise.train.offload.mover import Mover
from shardwise.train.offload.stores import Region


class Stored(torch.Tensor):
    region: Region
    outline: torch.Tensor  # on the meta device, and lying in its storage as this tensor does in the region


class Access(NamedTuple):
    """Without `reads`, the borrower must write every element."""

    tensor: torch.Tensor
    reads: bool = True
    writes: bool = False


class Borrowed:
    """Stored and plain tensors may be mixed. Views of one stored tensor stay views of one another."""

    def __init__(
        self, mover: Mover, accesses: Sequence[Access], on_host: bool = False, background: bool = True
    ) -> None:
        self._accesses = accesses
        sharing: dict[Region | int, list[int]] = defaultdict(list)
        for index, (tensor, _, _) in enumerate(accesses):
            sharing[tensor.region if isinstance(tensor, Stored) else index].append(index)
        self._groups = list(sharing.values())
        self._requests = [_request([accesses[index] for index in group]) for group in self._groups]
        self.loan = Loan(mover, self._requests, on_host, background)

    def __len__(self) -> int:
        return len(self._accesses)

    def wait(self, check: bool = True) -> list[torch.Tensor]:
        tensors = [access.tensor for access in self._accesses]
        with torch.inference_mode(False):
            for group, (what, _, _), lent in zip(self._groups, self._requests, self.loan.wait(check), strict=True):
                for index in group:
                    tensors[index] = _shaped(lent, what.start, tensors[index]) if isinstance(what, Span) else lent
        return tensors


def fetched(tensor: torch.Tensor, on_host: bool = False) -> torch.Tensor:
    """The values as a plain tensor, not to be changed. One that is plain already is returned as it is."""
    if not isinstance(tensor, Stored):
        return tensor
    return Borrowed(tensor.region.store.mover, [Access(tensor)], on_host, background=False).wait()[0]


@contextmanager
def editing(tensor: torch.Tensor, reads: bool = True) -> Iterator[torch.Tensor]:
    """A plain tensor whose values `tensor` has after the block. Without `reads`, it starts with any values."""
    if not isinstance(tensor, Stored):
        yield tensor
        return
    borrowed = Borrowed(tensor.region.store.mover, [Access(tensor, reads, True)], background=False)
    yield borrowed.wait()[0]
    borrowed.loan.give_back()


def _bounds(tensor: torch.Tensor) -> tuple[int, int]:
    """The tensor's first byte in its region, and the one after its last."""
    first = int(tensor.storage_offset())
    length = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (first * tensor.itemsize, (first + length) * tensor.itemsize) if tensor.numel() else (0, 0)


def _request(accesses: Sequence[Access]) -> Request:
    tensor, reads, writes = accesses[0]
    if not isinstance(tensor, Stored):
        return Request(tensor, reads, writes)
    starts, stops = zip(*(_bounds(access.tensor) for access in accesses), strict=True)
    start, stop = min(starts), max(stops)
    fills_blocks = start % BLOCK == 0 and (stop % BLOCK == 0 or stop == tensor.outline.untyped_storage().nbytes())
    reads = reads or len(accesses) > 1 or not fills_blocks or not tensor.outline.is_contiguous()
    span = Span(tensor.region, start - start % BLOCK, whole_blocks(stop))
    return Request(span, reads, any(access.writes for access in accesses))


def _shaped(memory: torch.Tensor, start: int, like: torch.Tensor) -> torch.Tensor:
    """`memory` holds the region from byte `start` on."""
    tensor = torch.empty(0 if like.numel() else like.shape, dtype=like.dtype, device=memory.device)
    if not like.numel():
        return tensor
    offset = (int(memory.storage_offset()) - start) // like.itemsize + int(like.storage_offset())
    return tensor.set_(memory.untyped_storage(), offset, like.shape, like.stride())
