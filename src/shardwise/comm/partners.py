"""The adjacent ranks that run one batch between them, and so take one path through a block.

They agree before each of their collectives, or once for all those of a block, which is then *covered*. Ranks that part
ways in a covered block would wait for each other for ever: one in a collective, and one in a host exchange. A thread
tells that from how many of each they have entered, and ends the job.
"""

from __future__ import annotations

import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, Protocol

from shardwise.comm.peers import Peers
from shardwise.comm.transports.base import Transport
from shardwise.errors import RankError
from shardwise.torch_internals import backward_id

WATCH_SECONDS = 1.0
_GRACE = 5  # looks, after which a wait that cannot be interrupted is ended with the process

logger = logging.getLogger("shardwise")


class Arbiter(Protocol):
    """The lockstep."""

    is_serving: bool

    def agree(self, partners: Partners, value: int, missing: Callable[[], Sequence[int]]) -> list[int]: ...

    def committed(self) -> AbstractContextManager[None]: ...


class Partners:
    def __init__(self, host: Transport, lockstep: Arbiter, peers: Peers | None = None) -> None:
        self.host, self.size, self._lockstep, self._peers = host, host.size, lockstep, peers
        self.committed = lockstep.committed
        self.users: weakref.WeakSet[Any] = weakref.WeakSet()  # while any lives, the lockstep keeps this group
        self.cover: tuple[int, int] | None = None  # the backward pass, or -1, and the block's identity
        self.left_by = ""  # the exception with which this rank last left a covered block
        self.trail = 0  # a digest of the covered collectives since the last agreement
        self.exchanges = self.finished = self._collectives = 0
        self._is_watched = False

    @property
    def is_covered(self) -> bool:
        return self._lockstep.is_serving or (self.cover is not None and self.cover[0] == backward_id())

    def agree(self, value: int, missing: Callable[[], Sequence[int]] = tuple) -> list[int]:
        """Each partner's value, cut to 62 bits."""
        value %= 1 << 62
        return self._lockstep.agree(self, value, missing) if self.size > 1 else [value]

    def note(self, signature: int) -> None:
        """Before a covered collective."""
        self._collectives += 1
        self.trail = hash((self.trail, signature))
        if not self._is_watched and self._peers is not None and self.cover is not None:
            self._is_watched = True
            threading.Thread(target=_watch, args=(weakref.ref(self),), name="shardwise-partners", daemon=True).start()

    def check_trails(self, trails: Sequence[int]) -> None:
        self.trail, self.left_by = 0, ""
        if len(set(trails)) > 1:
            error = self._parted(next(index for index, trail in enumerate(trails) if trail != trails[self.host.rank]))
            if self._peers is not None:
                self._peers.give_up(error)
            raise error

    def _parted(self, other: int) -> RankError:
        rank = self.host.rank if self._peers is None else self._peers.rank
        cause = f" Rank {rank} left it with {self.left_by}" if self.left_by else ""
        return RankError(
            f"Rank {rank} and rank {rank - self.host.rank + other} took different paths inside a block. "
            f"They run one batch between them, and must run the same code in it.{cause}"
        )

    def _look(self, peers: Peers, is_new: bool) -> None:
        """When the counts have stood still for a while."""
        exchanges, collectives = self.exchanges, self._collectives
        keys = [f"partners/{self.size}/{peers.rank - self.host.rank + index}" for index in range(self.size)]
        if is_new:
            peers.store.set(keys[self.host.rank], f"{exchanges} {collectives}")
        for index, key in enumerate(keys if self.finished < exchanges else ()):
            theirs = peers.store.get(key).split() if peers.store.check([key]) else None
            if theirs and int(theirs[0]) < exchanges and int(theirs[1]) > collectives and not peers.broken:
                peers.give_up(error := self._parted(index))
                time.sleep(_GRACE * WATCH_SECONDS)
                if peers.waiting.is_waiting:
                    logger.error("The job cannot go on: %s", error, extra={"for_rank_0": True})
                    os._exit(1)


def _watch(reference: weakref.ref[Partners]) -> None:
    seen = posted = None
    with suppress(RuntimeError):  # the store has gone
        while (partners := reference()) is not None and (peers := partners._peers) is not None and not peers.broken:
            if seen == (seen := (partners.exchanges, partners._collectives)):
                partners._look(peers, posted != (posted := seen))
            del partners, peers
            time.sleep(WATCH_SECONDS)
