"""Keeps the ranks' collectives matched, even when their models take different paths.

Before any data moves, each rank announces what it wants next as one integer, on the host. The least wish wins, every
rank carries it out, and those that wanted something else announce again. Wishes are numbered in the order in which a
step makes them, so the rank that lags is served first. Three kinds exist:

- A *service*, gathering or reducing one unit, needs only one rank to want it. The others take part with their shards,
  or with the gradient that they have so far.
- A *pause* ends a pass. A rank leaves it when no other rank is still in that pass, and serves them meanwhile.
- A *meeting* is an explicit collective call. All ranks must be at the same one, or all raise.

Under tensor parallelism a rank announces each wish to its *partners*, the ranks of its tensor group, first. When all of
them want a collective of their own, the rest of the job need not hear of it. Otherwise they all go on to the job's
exchange, so that no rank waits for a partner that in turn waits for the whole job. Engines of several tensor sizes give
a rank groups within groups, and a wish goes through them from the smallest outwards.

Under hybrid sharding the ranks that hold one copy of the state are a *neighbourhood*, which settles the services of
that engine alone. So between two pauses nothing crosses from one neighbourhood to another, not even a wish.
"""

from __future__ import annotations

import gc
import json
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, Protocol

import torch

from shardwise import errors
from shardwise.comm.peers import Peers
from shardwise.comm.transports.base import Transport
from shardwise.errors import RankError, ShardwiseError

_KIND = 1 << 40


class Pause(IntEnum):
    AFTER_FORWARD = 2 * _KIND
    AFTER_BACKWARD = 4 * _KIND
    AFTER_GENERATE = 5 * _KIND


_FAILED, _FORWARD, _BACKWARD, _MEETING, _AMONG_PARTNERS = 0, _KIND, 3 * _KIND, 6 * _KIND, 7 * _KIND
_SPLIT_PASS = "a pass through a tensor-parallel model, or reads its logits"


class Services(Protocol):
    """What an engine does for its units when any rank asks."""

    def serve_gather(self, unit: int) -> None: ...

    def serve_reduce(self, unit: int) -> None: ...


class Lockstep:
    def __init__(self, host: Transport, peers: Peers | None) -> None:
        self._host, self._peers = host, peers
        self._services: weakref.WeakValueDictionary[int, Services] = weakref.WeakValueDictionary()
        self._next_number = 0
        self._groups: list[Transport] = []  # of partners, on the host; each lies within the next
        self._users: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()  # of groups, by their size
        self._neighbours: Transport | None = None
        self._served_among: dict[int, int | None] = {}  # by unit, the size of the neighbourhood that holds all of it

    def set_neighbours(self, neighbours: Transport) -> None:
        """All ranks call it together, right after a meeting."""
        self._neighbours = neighbours
        self.drop_partners(lambda size: neighbours.size % size != 0)  # they would send each wish to the whole job

    def has_partners(self, size: int) -> bool:
        return any(group.size == size for group in self._groups)

    def add_partners(self, partners: Transport) -> None:
        """All ranks call it together, right after a meeting. Of any two groups, one must lie within the other."""
        self._groups = sorted([*self._groups, partners], key=lambda group: group.size)

    def add_user(self, partners: Transport, user: object) -> None:
        """The group is not dropped while `user` lives."""
        self._users[user] = partners.size

    def drop_partners(self, in_the_way: Callable[[int], bool]) -> list[int]:
        """All ranks call it together, right after a meeting. Returns the sizes that stay, as some rank uses them."""
        sizes = [group.size for group in self._groups if in_the_way(group.size)]
        if set(sizes) & set(self._users.values()):
            gc.collect()  # a deleted engine has cycles, and the answer must not depend on when Python looks for them
        used = [size for size in sizes if self._host.extremes(int(size in self._users.values()))[1]]
        self._groups = [group for group in self._groups if group.size in used or group.size not in sizes]
        return used

    def register(self, services: Services, units: int, neighbours: int | None = None) -> int:
        """Collective. Numbers an engine's units, and returns the first number. `neighbours` ranks hold all of them."""
        self.meet("initialize")
        _, first = self._host.extremes(self._next_number)
        self._next_number = first + units
        self._services.update(dict.fromkeys(range(first, first + units), services))
        self._served_among.update(dict.fromkeys(range(first, first + units), neighbours))
        return first

    def gather(self, unit: int, in_backward: bool) -> None:
        self._pursue(_BACKWARD + _KIND - 2 * unit - 2 if in_backward else _FORWARD + unit)

    def reduce(self, unit: int) -> None:
        self._pursue(_BACKWARD + _KIND - 2 * unit - 1)

    def pause(self, pause: Pause) -> None:
        self._pursue(pause)

    def meet(self, label: str) -> None:
        """Returns when every rank is at the collective call that `label` names."""
        self._pursue(_MEETING + zlib.crc32(label.encode(errors="replace")), label)

    def agree(self, partners: Transport, digest: int) -> bool:
        """Returns when all partners are at a collective of their own, and whether their digests of it are equal."""
        wish = _AMONG_PARTNERS + partners.size * _KIND + digest % _KIND
        while True:
            for group in self._groups if partners in self._groups else [partners]:
                least, greatest = group.extremes(wish)
                if group is partners and least // _KIND == greatest // _KIND:
                    return least == greatest
            self._exchange(wish, _SPLIT_PASS)

    def share(self, value: Any) -> list[Any]:
        """Every rank's JSON value. The ranks must have met."""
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
            self._announce(_FAILED)
            self._extremes(_FAILED)
            shared = self._shared_failure(error, label)
            if shared is error:
                raise
            raise shared from error
        self.meet(label)

    @contextmanager
    def committed(self) -> Iterator[None]:
        """Around collectives that were agreed on. The others are already in them, so a failure here ends the job."""
        try:
            yield
        except BaseException as error:
            if self._peers is not None:
                self._peers.give_up(error)
            raise

    def _pursue(self, wish: int, label: str = "") -> None:
        while True:
            self._announce(wish)
            if self._exchange(wish, label) == wish:
                return

    def _announce(self, wish: int) -> None:
        for group in self._groups:
            group.extremes(wish)

    def _extremes(self, wish: int) -> tuple[int, int]:
        """Among the neighbours if they can serve their least wish alone, and otherwise among all ranks."""
        near = self._neighbours
        # Partners in two neighbourhoods could not keep step with both.
        if near is not None and not any(near.size % partners.size for partners in self._groups):
            least, greatest = near.extremes(wish)
            if (unit := _unit_of(least)) is not None and self._served_among.get(unit) == near.size:
                return least, greatest
        return self._host.extremes(wish)

    def _exchange(self, wish: int, label: str) -> int:
        """One round. Carries out the least wish, and returns it."""
        least, greatest = self._extremes(wish)
        if least == _FAILED:
            raise self._shared_failure(None, label)
        if least >= _MEETING and least != greatest:
            raise self._mismatch(label)
        with self.committed():
            self._serve(least)
        return least

    def _serve(self, wish: int) -> None:
        if (unit := _unit_of(wish)) is None:
            return
        services = self._services.get(unit)
        if services is None:
            raise RankError("Another rank still uses an engine that this rank has deleted. Keep it on all ranks.")
        if wish >= _BACKWARD and wish % 2:
            services.serve_reduce(unit)
        else:
            services.serve_gather(unit)

    def _mismatch(self, label: str) -> RankError:
        first_rank_at = {other: rank for rank, other in reversed(list(enumerate(self.share(label))))}
        places = ", ".join(f"rank {rank} is in {other}" for other, rank in sorted(first_rank_at.items(), key=_by_rank))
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


def _unit_of(wish: int) -> int | None:
    """None unless the wish is for a service."""
    kind, detail = wish - wish % _KIND, wish % _KIND
    return detail if kind == _FORWARD else (_KIND - 1 - detail) // 2 if kind == _BACKWARD else None


def _by_rank(place: tuple[str, int]) -> int:
    return place[1]
