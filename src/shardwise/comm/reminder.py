"""Says which rank the others are waiting for, long before the time-out does."""

import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any

PATIENCE_SECONDS = 60.0
_BEATS = 6  # in that time
_ANSWER_SECONDS = 10.0

logger = logging.getLogger("shardwise")


def name_ranks(ranks: Sequence[int]) -> str:
    return ", ".join(f"rank {rank}" for rank in ranks[:8]) + (f" and {len(ranks) - 8} more" if len(ranks) > 8 else "")


@contextmanager
def reminding(message: str) -> Iterator[None]:
    """Logs `message` if the block takes long."""
    timer = threading.Timer(PATIENCE_SECONDS, logger.warning, ("%s", message))
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


class Reminder:
    """A context around each wait for other ranks, on any thread.

    A rank in a long wait keeps changing its key in the job's store. Those whose keys stand still are the ones that it
    waits for, even if they were stopped in the middle of a wait of their own.
    """

    def __init__(self, store: Any, rank: int, size: int, is_stopped: Callable[[int], bool]) -> None:
        self._store, self._rank, self._size, self._is_stopped = store, rank, size, is_stopped
        self._waits: dict[int, float] = {}
        self._said: set[str] = set()
        store.set(f"waiting/{rank}", "")
        threading.Thread(target=self._watch, name="shardwise-reminder", daemon=True).start()

    def __enter__(self) -> None:
        self._waits[threading.get_ident()] = time.monotonic()

    def __exit__(self, *_: object) -> None:
        self._waits.pop(threading.get_ident(), None)

    @property
    def is_waiting(self) -> bool:
        return bool(self._waits)

    def _since(self) -> float | None:
        return min(self._waits.copy().values(), default=None)

    def _watch(self) -> None:
        while True:
            time.sleep(beat := PATIENCE_SECONDS / _BEATS)
            if (since := self._since()) is None or time.monotonic() - since < beat:
                continue
            # On a thread of its own, since the store may be served by the very rank that is stopped.
            absent: Future[list[int]] = Future()
            roll_call = threading.Thread(target=self._call_roll, args=(since, absent), daemon=True)
            roll_call.start()
            roll_call.join(since + PATIENCE_SECONDS - time.monotonic())
            if self._since() == since and time.monotonic() >= since + PATIENCE_SECONDS:
                self._remind(since, absent)
            roll_call.join()

    def _call_roll(self, since: float, absent: Future[list[int]]) -> None:
        keys = [f"waiting/{rank}" for rank in range(self._size)]
        with suppress(RuntimeError):
            for beat in itertools.takewhile(lambda _: self._since() == since, itertools.count()):
                self._store.set(keys[self._rank], f"{since} {beat}")
                if beat == 1:
                    earlier = self._store.multi_get(keys)
                elif beat == _BEATS - 2:
                    now = self._store.multi_get(keys)
                    absent.set_result([rank for rank in range(self._size) if earlier[rank] == now[rank]])
                time.sleep(PATIENCE_SECONDS / _BEATS)

    def _remind(self, since: float, absent: Future[list[int]]) -> None:
        if late := [rank for rank in range(self._size) if self._is_stopped(rank)]:
            cause = f"{name_ranks(late)}, which a signal or a debugger has stopped. SIGCONT lets it go on."
        else:
            try:
                late = absent.result(_ANSWER_SECONDS)
            except TimeoutError:
                late, cause = [0], "the others, and the job's store does not answer. Look at rank 0 and its host."
            else:
                cause = (
                    f"{name_ranks(late) or 'the others'}. If that is not just slow, it may be stopped, or in a "
                    "torch.distributed call while this rank needs its shards: call engine.barrier() before that call."
                )
        if self._since() == since and cause not in self._said:  # once is enough for a job whose ranks often wait
            self._said.add(cause)
            # A command shows only rank 0's log, so another rank has to speak for it.
            stands_in = self._rank == next(rank for rank in itertools.count() if rank not in late) != 0
            text = "Rank %d has waited over %g s for %s"
            logger.warning(text, self._rank, PATIENCE_SECONDS, cause, extra={"for_rank_0": stands_in})
