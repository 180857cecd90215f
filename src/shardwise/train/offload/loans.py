"""Brings bytes to where they are needed, on the host or on the device, and takes the changed ones back."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import torch

from shardwise.errors import ShardwiseError
from shardwise.storage.scratch import Part, ScratchFile, whole_blocks
from shardwise.storage.tensorfile import bytes_of
from shardwise.train.offload.mover import Mover
from shardwise.train.offload.stores import Region, Transfer


class Span(NamedTuple):
    """Whole blocks of a region."""

    region: Region
    start: int
    stop: int


class Request(NamedTuple):
    what: Span | torch.Tensor  # a tensor is one that lives on the device
    reads: bool
    writes: bool


class _Route(NamedTuple):
    """The stations between the bytes' home and the borrower. Those that are not needed are None."""

    request: Request
    lent: torch.Tensor
    staged: torch.Tensor | None  # the host's side of the file
    source: torch.Tensor | None  # what `lent` is a copy of, across the gap between host and device


class Loan:
    """With `background`, reading starts at once on another thread, and `give_back` does not wait for the write."""

    def __init__(self, mover: Mover, requests: Sequence[Request], on_host: bool, background: bool) -> None:
        self._mover, self._background = mover, background
        mover.heap.limit()
        spans = [(what, writes) for what, _, writes in requests if isinstance(what, Span)]
        for store in {span.region.store for span, writes in spans if writes}:
            store.wait_until_writable()
        self._seen = [(span.region, span.region.changes) for span, _ in spans]
        self._routes = self._lay_out(requests, on_host or not mover.apart)
        self.size = sum(route.lent.nbytes for route in self._routes)
        # What is lent in place must wait for earlier transfers even if its values are not wanted.
        self._wanted = [r for r in self._routes if r.request.reads or (r.staged is None and r.source is None)]
        copies = [(route.lent, route.source) for route in self._wanted if route.source is not None]
        self._read = self._start(self._wanted, mover.reading_stream.prepare(copies), writing=False)

    @property
    def outdated(self) -> bool:
        return any(region.changes != changes for region, changes in self._seen)

    def wait(self, check: bool = True) -> list[torch.Tensor]:
        """For each request, the bytes of its span or a tensor like its tensor."""
        if self._read is not None:
            self._read.result()
        if check:
            self._check(self._wanted)
        return [route.lent for route in self._routes]

    def give_back(self) -> None:
        """Afterwards the lent tensors must not be changed."""
        changed, self._routes, self._wanted = [route for route in self._routes if route.request.writes], [], []
        for span, _ in _spans(changed):
            span.region.changes += 1
        changed = [route for route in changed if route.staged is not None or route.source is not None]
        copies = [(route.source, route.lent) for route in changed if route.source is not None]
        if self._start(changed, self._mover.writing_stream.prepare(copies), writing=True) is None:
            self._check(changed)

    def _check(self, routes: Sequence[_Route]) -> None:
        failures = (r.request.what.region.store.failure for r in routes if isinstance(r.request.what, Span))
        if failure := next(filter(None, failures), None):
            raise ShardwiseError(failure)

    def _lay_out(self, requests: Sequence[Request], on_host: bool) -> list[_Route]:
        mover = self._mover

        def staged_size(what: Span | torch.Tensor) -> int:
            if isinstance(what, Span):
                return what.stop - what.start if what.region.memory is None else 0
            return whole_blocks(what.nbytes) if on_host and mover.apart else 0

        sizes = [staged_size(request.what) for request in requests]
        routes = []
        with torch.inference_mode(False):
            for request, room in zip(requests, mover.pool.borrow(sum(sizes)).split(sizes), strict=True):
                what = request.what
                if isinstance(what, Span):
                    memory = what.region.memory
                    host = room if memory is None else memory[what.start : what.stop]
                    lent = host if on_host else torch.empty_like(host, device=mover.device)
                    routes.append(_Route(request, lent, room if memory is None else None, None if on_host else host))
                elif on_host and mover.apart:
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
        job = functools.partial(_move, self._mover, spans, earlier, copy, writing)
        if not self._background:
            job()
            return None
        size = sum(route.lent.nbytes for route in routes)
        done = self._mover.write_behind(job, size) if writing else self._mover.read_ahead(job)
        for (region, start, stop), _ in spans:
            unfinished = (transfer for transfer in region.transfers if not transfer.done.done())
            region.transfers = [*unfinished, Transfer(start, stop, writing, done)]
        return done


def _spans(routes: Sequence[_Route]) -> list[tuple[Span, _Route]]:
    return [(route.request.what, route) for route in routes if isinstance(route.request.what, Span)]


def _move(
    mover: Mover,
    spans: Sequence[tuple[Span, _Route]],
    earlier: Sequence[Future[None]],
    copy: Callable[[], None],
    writing: bool,
) -> None:
    """A failure is not raised but noted, in the mover and in the stores that can no longer be trusted."""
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
        mover.failure = mover.failure or cause
        for span, _ in spans:
            span.region.store.failure = span.region.store.failure or cause
