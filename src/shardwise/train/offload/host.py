"""Host memory that a disk and a GPU can reach directly, and the streams on which a GPU copies to and from it."""

import mmap
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import psutil
import torch

from shardwise.errors import ShardwiseError
from shardwise.kernels.heap import trim_heap

_HUGE_PAGE = 2 << 20
_LOOSEST_FIT = 8  # a buffer serves requests down to this fraction of its size

Copies = Sequence[tuple[torch.Tensor, torch.Tensor]]  # targets and sources


class _Pages(mmap.mmap):
    pinned: tuple[int, torch.device, int] | None = None  # by which process, for which GPU, and at which address

    def __del__(self) -> None:
        if self.pinned is not None and self.pinned[0] == os.getpid():
            with suppress(Exception):  # CUDA may have shut down
                _call_cuda(self.pinned[1], "cudaHostUnregister", self.pinned[2])


def _call_cuda(device: torch.device, function: str, *arguments: int) -> int:
    """A new thread starts on the first GPU, where this call would make a context for every rank."""
    with torch.cuda.device(device):
        return int(getattr(torch.cuda.cudart(), function)(*arguments))


def _bytes_over(memory: Any) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.frombuffer(memory, dtype=torch.uint8)


def _map(size: int, pin_for: torch.device | None) -> _Pages:
    """Torch's own pinned memory would be rounded up to a power of two, and never returned to the system."""
    unit = _HUGE_PAGE if size > 2 * _HUGE_PAGE else mmap.PAGESIZE
    size = -(-size // unit) * unit
    try:
        pages = _Pages(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError(f"The host has no {size / 1e6:,.0f} MB left for the state.") from error
    with suppress(OSError, AttributeError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    if pin_for is not None:
        with suppress(AttributeError):  # after a fork, as of a data worker, a write would move us off the pinned page
            pages.madvise(mmap.MADV_DONTFORK)
        address = _bytes_over(pages).data_ptr()
        if code := _call_cuda(pin_for, "cudaHostRegister", address, size, 0):
            raise ShardwiseError(
                f"Cannot pin {size / 1e6:,.0f} MB more of the host's memory (CUDA error {code}). Set pin_memory to "
                "false in the offload block, or offload to nvme."
            )
        pages.pinned = os.getpid(), pin_for, address
    return pages


def host_zeros(size: int, pin_for: torch.device | None) -> torch.Tensor:
    """Bytes that start at a page."""
    return _bytes_over(_map(size, pin_for))[:size]


class SwapBuffers:
    """One returns by itself when its last tensor is dropped, on whatever thread."""

    def __init__(self, pin_for: torch.device | None) -> None:
        self._pin_for, self._lock = pin_for, threading.Lock()
        self._returned: deque[_Pages] = deque()  # takes no lock, since a collection can strike while that is held
        self._idle: list[_Pages] = []

    def take(self, size: int) -> torch.Tensor:
        if not size:
            return torch.empty(0, dtype=torch.uint8, device="cpu")
        with self._lock:
            while self._returned:
                self._idle.append(self._returned.pop())
            loosest = _LOOSEST_FIT * max(size, mmap.PAGESIZE)
            pages = min((each for each in self._idle if size <= len(each) <= loosest), key=len, default=None)
            if pages is None:  # the new one takes over the work of those a little smaller
                self._idle = [each for each in self._idle if not size <= _LOOSEST_FIT * len(each) < _LOOSEST_FIT * size]
                pages = _map(size, self._pin_for)
            self._idle = [each for each in self._idle if each is not pages]
        view = memoryview(pages)[:size]
        weakref.finalize(view, self._returned.append, pages).atexit = False
        return _bytes_over(view)


class Heap:
    """Keeps the C library's heap from holding on to the tensors that have passed through it.

    Torch aligns its blocks, and glibc often cannot use a freed one for the next of the same size. So a model that
    streams through the heap, a weight or a gradient at a time, would end up resident all the same.
    """

    def __init__(self, slack: int) -> None:
        self._slack, self._most_in_use, self._process = slack, 0, psutil.Process()

    def limit(self) -> None:
        """Trims only where the process would grow, since pages that are given back are slow to touch again."""
        if self._process.memory_info().rss > self._most_in_use + self._slack:
            trim_heap()
            self._most_in_use = max(self._most_in_use, self._process.memory_info().rss)


class SideStream:
    """Copies between the host and the device, beside the device's computing."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def prepare(self, copies: Copies) -> Callable[[], None]:
        """A function for any thread. It copies once the device has done all that it was asked so far, and waits."""
        stream = self._stream if copies else None
        asked = None if stream is None else torch.cuda.current_stream(self._device).record_event()

        @torch.no_grad()
        def copy() -> None:
            if stream is None or asked is None:
                for target, source in copies:
                    target.copy_(source)
                return
            with torch.cuda.device(self._device), torch.cuda.stream(stream):
                stream.wait_event(asked)
                for target, source in copies:
                    target.copy_(source, non_blocking=True)
            stream.synchronize()

        return copy
