"""Keeps the ranks' collectives matched, even when their models take different paths.

Before any data moves, the ranks make a *host exchange*, in which each posts what it wants next as one integer. The
least request wins, every rank carries it out, and those that wanted something else post again. Requests are numbered
in the order in which a step makes them, so the rank that lags is served first.

- A *service*, the all-gather or reduce-scatter of one unit, needs only one rank to ask. The others take part with their
  shards, or with the gradient that they have so far.
- A rank leaves the *end of a pass* when no other rank is still in that pass, and serves them meanwhile.
- A *barrier* is an explicit collective call. All ranks must be at the same one, or all raise.
- An *agreement* is among `Partners`, the ranks that run one batch between them.

Partners exchange among themselves first, since the rest of the job need not hear of an agreement. Otherwise they all go
on to the job's exchange, so that no rank waits for a partner that in turn waits for the job. Engines of several sizes
give a rank groups within groups, and a request goes through them from the smallest outwards. While all partners are in
a pass that ends in the job's exchange anyway, they skip their own: the job's tells them as much.

Under hybrid sharding the ranks that hold one copy of the state are a *neighbourhood*, which settles the services of
that engine alone. So within a pass nothing crosses from one neighbourhood to another, not even a request.
"""

import gc
import json
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import torch

from shardwise import errors
from shardwise.comm.partners import Partners
from shardwise.comm.peers import Peers
from shardwise.comm.transports.base import Transport
from shardwise.errors import RankError, ShardwiseError
from shardwise.torch_internals import in_backward

_KIND = 1 << 40
_FAILED, _FORWARD, _BACKWARD, _BARRIER, _AGREEMENT = 0, _KIND, 4 * _KIND, 8 * _KIND, 9 * _KIND
_GO_ON = (2 * _KIND, 5 * _KIND)  # in a forward and a backward pass: needs nothing, but keeps the pass open
_SPLIT_PASS = "a pass through a split model, or reads its logits"

Service = Callable[[int], None]  # takes a unit's place among those that were registered together


class EndOf(IntEnum):
    FORWARD = 3 * _KIND
    BACKWARD = 6 * _KIND
    GENERATE = 7 * _KIND


class Lockstep:
    def __init__(self, host: Transport, peers: Peers | None) -> None:
        self._host, self._peers = host, peers
        self._services: dict[tuple[int, bool], tuple[weakref.WeakMethod[Service], int, int | None]] = {}
        self._next_number = 0
        self._groups: list[Partners] = []  # each lies within the next
        self._neighbours: Transport | None = None
        self._direct = False  # whether the partners skip their own exchange; they all learn it from the last one
        self.is_serving = False

    def set_neighbours(self, neighbours: Transport) -> None:
        """All ranks call it together, right after a barrier."""
        self._neighbours = neighbours
        self.drop_partners(lambda size: neighbours.size % size != 0)  # they would send each request to the whole job

    def has_partners(self, size: int) -> bool:
        return size == 1 or any(group.size == size for group in self._groups)

    def add_partners(self, partners: Partners) -> None:
        """All ranks call it together, right after a barrier. Of any two groups, one must lie within the other."""
        self._groups = sorted([*self._groups, partners], key=lambda group: group.size)

    def drop_partners(self, in_the_way: Callable[[int], bool]) -> list[int]:
        """All ranks call it together, right after a barrier. Returns the sizes that stay, as some rank uses them."""
        leaving = [group for group in self._groups if in_the_way(group.size)]
        if any(group.users for group in leaving):
            gc.collect()  # a deleted engine has cycles, and the answer must not depend on when Python looks for them
        used = [group for group in leaving if self._host.extremes(len(group.users))[1]]
        self._groups = [group for group in self._groups if group in used or group not in leaving]
        return [group.size for group in used]

    def register(
        self, gather: Service | None = None, reduce: Service | None = None, units: int = 1, among: int | None = None
    ) -> int:
        """Collective. Numbers some units, and returns the first number. The services are methods, and held weakly.

        `among` is the size of a neighbourhood that can serve them alone.
        """
        self.barrier("initialize")
        _, first = self._host.extremes(self._next_number)
        self._next_number = first + units
        if self._neighbours is not None and among not in (None, self._neighbours.size):
            gc.collect()  # so that a deleted engine's neighbourhood costs the new one no exchange
            sizes = {size for service, _, size in self._services.values() if service() is not None}
            self._neighbours = self._neighbours if self._host.extremes(self._neighbours.size in sizes)[1] else None
        for reduces, service in (False, gather), (True, reduce):
            if service is not None:
                entry = weakref.WeakMethod(service), first, among
                self._services.update(((number, reduces), entry) for number in range(first, first + units))
        return first

    def gather(self, unit: int, backward: bool = False, in_pass: bool = False) -> None:
        """`in_pass` promises an `end_of` that pass."""
        self._pursue(_gather_request(unit, backward), in_pass=in_pass)

    def reduce(self, unit: int, in_pass: bool = False) -> None:
        self._pursue(_gather_request(unit, True) + 1, in_pass=in_pass)

    def end_of(self, which: EndOf) -> None:
        self._pursue(which)

    def barrier(self, label: str) -> None:
        """Returns when every rank is at the collective call that `label` names."""
        self._pursue(_BARRIER + zlib.crc32(label.encode(errors="replace")), label)

    def agree(self, partners: Partners, value: int, missing: Callable[[], Sequence[int]] = tuple) -> list[int]:
        """Returns the partners' values, once all of them are at an agreement and have the units that they miss.

        `missing` is asked anew for each exchange. The one that gathers the last unit also settles the agreement.
        """
        waiting, go_on, first = _AGREEMENT + partners.size, _GO_ON[backward := in_backward()], True
        while True:
            units = missing()
            request = _gather_request(units[0], backward) if units else go_on if self._direct else waiting
            in_pass = bool(units) or (self._direct and first)
            post = request, in_pass, partners.size * (len(units) < 2), value, partners.trail
            table = self._among_partners(post, partners)
            if table is None:
                least, table = self._among_all(post, _SPLIT_PASS, partners.size)
                if any(
                    size != partners.size or theirs not in (least, waiting, *_GO_ON) for theirs, _, size, *_ in table
                ):
                    first = False
                    continue
                missing()  # which takes note of what has come
            partners.check_trails([trail for *_, trail in table])
            return [value for *_, value, _ in table]

    def share(self, value: Any) -> list[Any]:
        """Every rank's JSON value. The ranks must be together, as after a barrier."""
        text = json.dumps(value).encode()
        _, longest = self._host.extremes(len(text))
        stacked = self._host.stack(torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8))
        return [json.loads(row.tobytes()) for row in stacked.numpy()]

    @contextmanager
    def together(self, label: str) -> Iterator[None]:
        """An exception that any rank raises in this block is raised on all of them, as a `ShardwiseError`."""
        try:
            yield
        except Exception as error:
            if isinstance(error, RankError) or getattr(error, "raised_on_all_ranks", False):
                raise
            self._among_partners(post := (_FAILED, False, 0, 0, 0))
            self._exchange_widely(post)
            shared = self._shared_failure(error, label)
            if shared is error:
                raise
            raise shared from error
        self.barrier(label)

    @contextmanager
    def committed(self) -> Iterator[None]:
        """Around collectives that were agreed on. The others are already in them, so a failure here ends the job."""
        try:
            yield
        except BaseException as error:
            if self._peers is not None:
                self._peers.give_up(error)
            raise

    def _pursue(self, request: int, label: str = "", in_pass: bool = False) -> None:
        post = request, in_pass, 0, 0, 0
        while True:
            self._among_partners(post)
            if self._among_all(post, label)[0] == request:
                return

    def _exchange(self, transport: Transport, post: Sequence[int]) -> list[list[int]]:
        """A post is a request, whether it is made in a pass, and an agreement's size, value and trail."""
        inside = [group for group in self._groups if group.size <= transport.size]
        for group in inside:
            group.exchanges += 1
        table = transport.exchange(*post)
        for group in inside:
            group.finished = group.exchanges
        return table

    def _among_partners(self, post: Sequence[int], agreeing: Partners | None = None) -> list[list[int]] | None:
        """Returns the posts of `agreeing`, if these settle an agreement."""
        for group in () if self._direct else self._groups:
            table = self._exchange(group.host, post)
            if group is agreeing and all(request == _AGREEMENT + group.size for request, *_ in table):
                return table
        return None

    def _among_all(self, post: Sequence[int], label: str, partners: int = 1) -> tuple[int, list[list[int]]]:
        """Carries out the least request. Returns it, and the posts of that many partners."""
        table, rank = self._exchange_widely(post)
        least, greatest = min(table)[0], max(table)[0]
        if least == _FAILED:
            raise self._shared_failure(None, label)
        if least >= _BARRIER and least != greatest:
            raise self._mismatch(label)
        if (key := _service_of(least)) is not None:
            self._serve(key)
        return least, _around(table, rank, partners)

    def _exchange_widely(self, post: Sequence[int]) -> tuple[list[list[int]], int]:
        """Among the neighbours if they can serve their least request alone, and otherwise among all ranks."""
        transport, table = self._neighbours, None
        # Partners in two neighbourhoods could not keep step with both.
        if transport is not None and not any(transport.size % group.size for group in self._groups):
            table = self._exchange(transport, post)
            entry = self._services.get(_service_of(least := min(table)[0]) or (-1, False))
            if least not in _GO_ON and (entry is None or entry[2] != transport.size):
                table = None
        if table is None or transport is None:
            transport, table = self._host, self._exchange(self._host, post)
        if self._groups:
            self._direct = all(in_pass for _, in_pass, *_ in _around(table, transport.rank, self._groups[-1].size))
        return table, transport.rank

    def _serve(self, key: tuple[int, bool]) -> None:
        outer, self.is_serving = self.is_serving, True
        try:
            with self.committed():
                entry = self._services.get(key)
                if entry is None or (service := entry[0]()) is None:
                    raise RankError(
                        "Another rank still uses an engine that this rank has deleted. Keep it on all ranks."
                    )
                service(key[0] - entry[1])
        finally:
            self.is_serving = outer

    def _mismatch(self, label: str) -> RankError:
        labels = self.share(label)
        places = ", ".join(f"rank {labels.index(other)} is in {other}" for other in dict.fromkeys(labels))
        return RankError(f"The ranks made different calls: {places}. Make the same calls on every rank, in one order.")

    def _shared_failure(self, error: Exception | None, label: str) -> ShardwiseError:
        if error is None:
            report = None
        elif isinstance(error, ShardwiseError):
            report = [
                next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__).__name__,
                str(error),
            ]
        else:
            report = [ShardwiseError.__name__, f"{label} failed with {type(error).__name__}: {error}"]
        reports = self.share(report)
        rank, (kind, message) = next((rank, report) for rank, report in enumerate(reports) if report)
        everywhere = all(other == [kind, message] for other in reports)
        if everywhere and isinstance(error, ShardwiseError):
            shared = error
        else:
            shared = getattr(errors, kind, ShardwiseError)(message if everywhere else f"On rank {rank}: {message}")
        shared.raised_on_all_ranks = True  # type: ignore[attr-defined]
        return shared


def _gather_request(unit: int, backward: bool) -> int:
    """Going backward, later units come first, and a unit's reduce-scatter is the next number."""
    return _BACKWARD + _KIND - 2 * unit - 2 if backward else _FORWARD + unit


def _service_of(request: int) -> tuple[int, bool] | None:
    """The unit, and whether it is to be reduced. None unless the request is for a service."""
    kind, detail = request - request % _KIND, request % _KIND
    if kind == _BACKWARD:
        return (_KIND - 1 - detail) // 2, detail % 2 == 1
    return (detail, False) if kind == _FORWARD else None


def _around(table: list[list[int]], rank: int, size: int) -> list[list[int]]:
    return table[rank // size * size :][:size]
