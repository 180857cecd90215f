"""Says why a rank is waiting, long before the time-out does."""

from __future__ import annotations

import logging
import threading
import time
import weakref

PATIENCE_SECONDS = 60.0


class Reminder:
    """A context around each wait for the other ranks. A thread looks now and then whether one is taking long."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.waiting_since: float | None = None
        threading.Thread(target=_watch, args=(weakref.ref(self),), name="shardwise-reminder", daemon=True).start()

    def __enter__(self) -> None:
        self.waiting_since = time.monotonic()

    def __exit__(self, *_: object) -> None:
        self.waiting_since = None


def _watch(reference: weakref.ref[Reminder]) -> None:
    while (reminder := reference()) is not None:
        since = reminder.waiting_since
        if since is not None and time.monotonic() - since > PATIENCE_SECONDS:
            logging.getLogger("shardwise").warning(
                "Rank %d has waited over %g s for the other ranks. If they are not just slow, one may be in a "
                "torch.distributed call while this one needs its shards: call engine.barrier() before that call.",
                reminder.rank,
                PATIENCE_SECONDS,
            )
            return  # once is enough for a job whose ranks often wait
        del reminder
        time.sleep(PATIENCE_SECONDS / 4)
