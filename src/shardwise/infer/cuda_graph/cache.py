"""A cache borrows its buffers, so that their graphs serve the next call of `generate` too."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from typing import Any

import torch

from shardwise.errors import UsageError
from shardwise.infer.cpu_decoder.cache import Cache, require_whole
from shardwise.infer.cuda_graph.buffers import Buffers, bucket, plain_mode
from shardwise.infer.cuda_graph.outline import Outline

_MOST_SPARE = 4


class Lender:
    """Keeps the buffers that were given back last."""

    def __init__(self, model: Any, outline: Outline) -> None:
        self._model, self._outline = model, outline
        self.spare: deque[Buffers] = deque(maxlen=_MOST_SPARE)  # no lock: a finalizer appends, at any moment

    def lend(self, slots: int, capacity: int) -> Buffers:
        with plain_mode(self._outline.device):
            if (buffers := self._take(slots, bucket(capacity))) is not None:
                buffers.states.zero_()
                return buffers
            try:
                return Buffers(self._model, self._outline, slots, bucket(capacity))
            except torch.OutOfMemoryError:
                if not self.spare:
                    raise UsageError(
                        f"The GPU has no room to cache {slots} sequence(s) of {bucket(capacity)} tokens. Ask for "
                        "fewer tokens or sequences, or leave out enable_cuda_graph."
                    ) from None
        self.spare.clear()
        return self.lend(slots, capacity)

    def _take(self, slots: int, room: int) -> Buffers | None:
        for buffers in sorted(self.spare.copy(), key=lambda each: each.room):
            if buffers.slots == slots and buffers.room >= room:
                try:
                    self.spare.remove(buffers)
                except (ValueError, IndexError):  # another thread was faster
                    continue
                return buffers
        return None


class GraphCache:
    """As the fused decoder's `Cache`."""

    check_slot: Any = Cache.check_slot

    def __init__(self, lender: Lender, slots: int, capacity: int) -> None:
        require_whole(slots, "A cache's number of slots", 1)
        require_whole(capacity, "A cache's capacity", 1)
        self.lender, self.capacity, self.lengths, self.lock = lender, capacity, (0,) * slots, threading.RLock()
        self._hold(lender.lend(slots, capacity))

    def truncate(self, slot: int, length: int = 0) -> None:
        with self.lock:
            Cache.truncate(self, slot, length)  # type: ignore[arg-type]
            self.buffers.clear(slot, length)

    def grow(self, capacity: int) -> None:
        require_whole(capacity, "A cache's capacity", 1)
        with self.lock:
            if capacity > self.buffers.room:
                larger, used = self.lender.lend(len(self.lengths), capacity), max(self.lengths)
                with plain_mode(larger.states.device):
                    larger.states[..., :used, :] = self.buffers.states[..., :used, :]
                self._give_back.detach()  # the larger buffers can do all that these could
                self._hold(larger)
            self.capacity = max(capacity, self.capacity)

    def _hold(self, buffers: Buffers) -> None:
        self.buffers = buffers
        self._give_back: Any = weakref.finalize(self, self.lender.spare.append, buffers)
