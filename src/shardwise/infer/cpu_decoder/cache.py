"""The keys and values of several sequences, each in a slot of its own."""

from __future__ import annotations

import threading
from typing import Any

import torch

from shardwise.comm.buffers import allocate
from shardwise.errors import ConfigError, UsageError
from shardwise.kernels.decoder.program import PAGE, Program, Workspace


class Cache:
    """Made by `FusedDecoder.new_cache`, and for that decoder alone. Memory is touched only as the slots fill."""

    def __init__(self, program: Program, slots: int, capacity: int, dtype: torch.dtype) -> None:
        require_whole(slots, "A cache's number of slots", 1)
        require_whole(capacity, "A cache's capacity", 1)
        self.program, self.workspace = program, Workspace()
        self.capacity, self.lengths = capacity, (0,) * slots  # in tokens; read them, and leave changes to the methods
        self.pages = self._empty(capacity, dtype)
        self.lock = threading.RLock()  # native code must not lose the memory that it works on

    @property
    def dtype(self) -> torch.dtype:
        return self.pages.dtype

    @property
    def used_bytes(self) -> int:
        return sum(self.lengths) * self.program.token_size * self.pages.itemsize

    def truncate(self, slot: int, length: int = 0) -> None:
        """Keeps the first `length` tokens of a slot."""
        with self.lock:
            self.check_slot(slot)
            require_whole(length, "A length", 0)
            if length > self.lengths[slot]:
                raise UsageError(f"Slot {slot} holds {self.lengths[slot]} tokens, so it cannot be cut to {length}.")
            self.lengths = (*self.lengths[:slot], length, *self.lengths[slot + 1 :])

    def grow(self, capacity: int) -> None:
        """Makes room for at least `capacity` tokens in each slot, and keeps what the slots hold."""
        require_whole(capacity, "A cache's capacity", 1)
        with self.lock:
            if capacity > self.pages.shape[1] * PAGE:
                self._move_to(self._empty(capacity, self.dtype))
            self.capacity = max(capacity, self.capacity)

    def widen(self) -> None:
        """Changes to fp32, for a model whose keys, values or scores are too large for fp16."""
        with self.lock:
            self._move_to(self._empty(self.capacity, torch.float32))

    def check_slot(self, slot: Any) -> None:
        if type(slot) is not int or not 0 <= slot < len(self.lengths):
            raise ConfigError(f"This cache has the slots 0 to {len(self.lengths) - 1}, and no slot {slot!r}.")

    def _empty(self, capacity: int, dtype: torch.dtype) -> torch.Tensor:
        slots, pages, size = len(self.lengths), -(-capacity // PAGE), self.program.page_size
        wanted = slots * pages * size * dtype.itemsize
        try:
            memory = allocate(wanted, torch.device("cpu"))
        except (RuntimeError, TypeError) as error:
            raise UsageError(
                f"A cache for {slots} sequence(s) of {capacity} tokens takes {wanted / 1e9:.1f} GB, which this machine "
                "cannot give. Ask for fewer tokens, or for fewer sequences at a time."
            ) from error
        return memory.view(dtype).view(slots, pages, size)

    def _move_to(self, pages: torch.Tensor) -> None:
        for slot, length in enumerate(self.lengths):
            used = -(-length // PAGE)
            pages[slot, :used] = self.pages[slot, :used]
        self.pages = pages


def require_whole(value: Any, what: str, least: int) -> None:
    if type(value) is not int or value < least:
        raise ConfigError(f"{what} is a whole number of at least {least}, not {value!r}.")
