"""Where offloaded bytes lie: in regions of a scratch file, or of the host's memory."""

from __future__ import annotations

import threading
import weakref
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import torch

from shardwise.comm.world import timeout_seconds
from shardwise.errors import CheckpointError
from shardwise.storage.scratch import ScratchFile, whole_blocks
from shardwise.storage.tensorfile import bytes_of
from shardwise.train.offload import swapper as swapping
from shardwise.train.offload.host import host_zeros
from shardwise.train.offload.swapper import AsyncSwapper


class Transfer(NamedTuple):
    start: int
    stop: int
    writes: bool
    done: Future[None]


@dataclass(eq=False)
class StoreRegion:
    """The bytes of one tensor, padded to whole blocks."""

    store: Store
    size: int
    offset: int = 0  # in the file
    memory: torch.Tensor | None = None  # or the bytes themselves
    changes: int = 0  # writes begun so far
    transfers: list[Transfer] = field(default_factory=list)  # in the background, and maybe not done


class Store:
    """In `file`, or with None in the host's memory."""

    def __init__(self, swapper: AsyncSwapper, file: ScratchFile | None, pin: bool = False) -> None:
        self.swapper, self.file, self._pin_for = swapper, file, swapper.gpu_if(pin)
        self.failure: str | None = None
        self.saved: threading.Event | None = None  # set once a save in the background has read all that it needs
        self._end = 0
        self._free: defaultdict[int, list[int]] = defaultdict(list)  # offsets, by size

    def zeros(self, sizes: Sequence[int]) -> list[StoreRegion]:
        sizes = [whole_blocks(size) for size in sizes]
        if self.file is not None:
            return [self._in_file(self.file, size) for size in sizes]
        memory = host_zeros(sum(sizes), self._pin_for) if sizes else torch.empty(0)
        starts = accumulate(sizes, initial=0)
        return [StoreRegion(self, size, memory=memory[at : at + size]) for at, size in zip(starts, sizes, strict=False)]

    def wait_until_writable(self) -> None:
        if self.saved is not None and not self.saved.wait(seconds := 2 * timeout_seconds()):
            raise CheckpointError(
                f"A save in the background is still reading the offloaded state after {seconds:g} s. If the disk is "
                "only slow, raise SHARDWISE_TIMEOUT (in seconds)."
            )

    def _in_file(self, file: ScratchFile, size: int) -> StoreRegion:
        if self._free[size]:
            offset = self._free[size].pop()
            zeros = bytes_of(self.swapper.buffers.take(min(size, swapping.BATCH_BYTES)).zero_())
            file.write((offset + done, zeros[: size - done]) for done in range(0, size, len(zeros)))
        else:
            file.reserve(self._end + size)
            offset, self._end = self._end, self._end + size
        region = StoreRegion(self, size, offset)
        weakref.finalize(region, self._free[size].append, offset).atexit = False
        return region
