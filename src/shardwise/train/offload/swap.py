"""Swaps stored tensors in, to the host or the device, as plain ones, and swaps the changed ones out again."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import NamedTuple

import torch

from shardwise.errors import ShardwiseError
from shardwise.storage.scratch import BLOCK, Part, ScratchFile, whole_blocks
from shardwise.storage.tensorfile import bytes_of
from shardwise.train.offload.stores import StoreRegion, Transfer
from shardwise.train.offload.swapper import AsyncSwapper


class Stored(torch.Tensor):
    region: StoreRegion
    outline: torch.Tensor  # on the meta device, and lying in its storage as this tensor does in the region


class Access(NamedTuple):
    """Without `reads`, the caller must write every element."""

    tensor: torch.Tensor
    reads: bool = True
    writes: bool = False


class _Span(NamedTuple):
    """Whole blocks of a region."""

    region: StoreRegion
    start: int
    stop: int


class _Request(NamedTuple):
    what: _Span | torch.Tensor  # a tensor is one that lives on the device
    reads: bool
    writes: bool


class _Route(NamedTuple):
    """The stations between the bytes' home and the caller. Those that are not needed are None."""

    request: _Request
    plain: torch.Tensor
    staged: torch.Tensor | None  # the host's side of the file
    source: torch.Tensor | None  # what `plain` is a copy of, across the gap between host and device


class Swap:
    """Stored and plain tensors may be mixed. Views of one stored tensor stay views of one another.

    With `background`, the swap-in starts at once on another thread, and `swap_out` does not wait for the write.
    """

    def __init__(
        self, swapper: AsyncSwapper, accesses: Sequence[Access], on_host: bool = False, background: bool = True
    ) -> None:
        self._swapper, self.accesses, self._background = swapper, accesses, background
        sharing: dict[StoreRegion | int, list[int]] = defaultdict(list)
        for index, (tensor, _, _) in enumerate(accesses):
            sharing[tensor.region if isinstance(tensor, Stored) else index].append(index)
        self._groups = list(sharing.values())
        requests = [_request([accesses[index] for index in group]) for group in self._groups]
        swapper.heap.limit()
        spans = [(what, writes) for what, _, writes in requests if isinstance(what, _Span)]
        for store in {span.region.store for span, writes in spans if writes}:
            store.wait_until_writable()
        self._seen = [(span.region, span.region.changes) for span, _ in spans]
        self._routes = self._lay_out(requests, on_host or not swapper.apart)
        self.size = sum(route.plain.nbytes for route in self._routes)
        # What is used in place must wait for earlier transfers even if its values are not wanted.
        self._wanted = [r for r in self._routes if r.request.reads or (r.staged is None and r.source is None)]
        copies = [(route.plain, route.source) for route in self._wanted if route.source is not None]
        self._read = self._start(self._wanted, swapper.reading_stream.prepare(copies), writing=False)

    @property
    def outdated(self) -> bool:
        return any(region.changes != changes for region, changes in self._seen)

    def wait(self, check: bool = True) -> list[torch.Tensor]:
        """A plain tensor for each access."""
        if self._read is not None:
            self._read.result()
        if check:
            _check(self._wanted)
        tensors = [access.tensor for access in self.accesses]
        with torch.inference_mode(False):
            for group, ((what, _, _), plain, _, _) in zip(self._groups, self._routes, strict=True):
                for index in group:
                    tensors[index] = _shaped(plain, what.start, tensors[index]) if isinstance(what, _Span) else plain
        return tensors

    def swap_out(self) -> None:
        """Afterwards the plain tensors must not be changed."""
        changed, self._routes, self._wanted = [route for route in self._routes if route.request.writes], [], []
        for span, _ in _spans(changed):
            span.region.changes += 1
        changed = [route for route in changed if route.staged is not None or route.source is not None]
        copies = [(route.source, route.plain) for route in changed if route.source is not None]
        if self._start(changed, self._swapper.writing_stream.prepare(copies), writing=True) is None:
            _check(changed)

    def _lay_out(self, requests: Sequence[_Request], on_host: bool) -> list[_Route]:
        swapper = self._swapper

        def staged_size(what: _Span | torch.Tensor) -> int:
            if isinstance(what, _Span):
                return what.stop - what.start if what.region.memory is None else 0
            return whole_blocks(what.nbytes) if on_host and swapper.apart else 0

        sizes = [staged_size(request.what) for request in requests]
        routes = []
        with torch.inference_mode(False):
            for request, room in zip(requests, swapper.buffers.take(sum(sizes)).split(sizes), strict=True):
                what = request.what
                if isinstance(what, _Span):
                    memory = what.region.memory
                    host = room if memory is None else memory[what.start : what.stop]
                    plain = host if on_host else torch.empty_like(host, device=swapper.device)
                    routes.append(_Route(request, plain, room if memory is None else None, None if on_host else host))
                elif on_host and swapper.apart:
                    routes.append(_Route(request, room[: what.nbytes].view(what.dtype).view(what.shape), None, what))
                else:
                    routes.append(_Route(request, what, None, None))
        return routes

    def _start(self, routes: Sequence[_Route], copy: Callable[[], None], writing: bool) -> Future[None] | None:
        if not routes:
            return None
        spans = _spans(routes)
        earlier = [
            transfer.done
            for span, route in spans
            for transfer in span.region.transfers
            if (transfer.writes or route.request.writes) and transfer.start < span.stop and span.start < transfer.stop
        ]
        job = functools.partial(_move, self._swapper, spans, earlier, copy, writing)
        if not self._background:
            job()
            return None
        size = sum(route.plain.nbytes for route in routes)
        done = self._swapper.swap_out(job, size) if writing else self._swapper.prefetch(job)
        for (region, start, stop), _ in spans:
            unfinished = (transfer for transfer in region.transfers if not transfer.done.done())
            region.transfers = [*unfinished, Transfer(start, stop, writing, done)]
        return done


def fetched(tensor: torch.Tensor, on_host: bool = False) -> torch.Tensor:
    """The values as a plain tensor, not to be changed. One that is plain already is returned as it is."""
    if not isinstance(tensor, Stored):
        return tensor
    return Swap(tensor.region.store.swapper, [Access(tensor)], on_host, background=False).wait()[0]


@contextmanager
def editing(tensor: torch.Tensor, reads: bool = True) -> Iterator[torch.Tensor]:
    """A plain tensor whose values `tensor` has after the block. Without `reads`, it starts with any values."""
    if not isinstance(tensor, Stored):
        yield tensor
        return
    swap = Swap(tensor.region.store.swapper, [Access(tensor, reads, True)], background=False)
    yield swap.wait()[0]
    swap.swap_out()


def _bounds(tensor: torch.Tensor) -> tuple[int, int]:
    """The tensor's first byte in its region, and the one after its last."""
    first = int(tensor.storage_offset())
    length = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (first * tensor.itemsize, (first + length) * tensor.itemsize) if tensor.numel() else (0, 0)


def _request(accesses: Sequence[Access]) -> _Request:
    tensor, reads, writes = accesses[0]
    if not isinstance(tensor, Stored):
        return _Request(tensor, reads, writes)
    starts, stops = zip(*(_bounds(access.tensor) for access in accesses), strict=True)
    start, stop = min(starts), max(stops)
    fills_blocks = start % BLOCK == 0 and (stop % BLOCK == 0 or stop == tensor.outline.untyped_storage().nbytes())
    reads = reads or len(accesses) > 1 or not fills_blocks or not tensor.outline.is_contiguous()
    span = _Span(tensor.region, start - start % BLOCK, whole_blocks(stop))
    return _Request(span, reads, any(access.writes for access in accesses))


def _shaped(memory: torch.Tensor, start: int, like: torch.Tensor) -> torch.Tensor:
    """`memory` holds the region from byte `start` on."""
    tensor = torch.empty(0 if like.numel() else like.shape, dtype=like.dtype, device=memory.device)
    if not like.numel():
        return tensor
    offset = (int(memory.storage_offset()) - start) // like.itemsize + int(like.storage_offset())
    return tensor.set_(memory.untyped_storage(), offset, like.shape, like.stride())


def _check(routes: Sequence[_Route]) -> None:
    if failure := next(filter(None, (span.region.store.failure for span, _ in _spans(routes))), None):
        raise ShardwiseError(failure)


def _spans(routes: Sequence[_Route]) -> list[tuple[_Span, _Route]]:
    return [(route.request.what, route) for route in routes if isinstance(route.request.what, _Span)]


def _move(
    swapper: AsyncSwapper,
    spans: Sequence[tuple[_Span, _Route]],
    earlier: Sequence[Future[None]],
    copy: Callable[[], None],
    writing: bool,
) -> None:
    """A failure is not raised but noted, in the swapper and in the stores that can no longer be trusted."""
    for transfer in earlier:
        transfer.result()
    try:
        if writing:
            copy()
        parts: dict[ScratchFile, list[Part]] = defaultdict(list)
        for (region, start, _), route in spans:
            if region.store.file is not None and route.staged is not None and region.store.failure is None:
                parts[region.store.file].append((region.offset + start, bytes_of(route.staged)))
        for file, its_parts in parts.items():
            (file.write if writing else file.read)(its_parts)
        if not writing:
            copy()
    except Exception as error:
        cause = str(error) if isinstance(error, ShardwiseError) else f"Moving offloaded state failed: {error!r}"
        swapper.failure = swapper.failure or cause
        for span, _ in spans:
            span.region.store.failure = span.region.store.failure or cause
