"""Keeps the C library's heap from holding on to the tensors that have passed through it.

Torch aligns its blocks, and glibc often cannot use a freed one for the next of the same size. So a model that streams
through the heap, a weight or a gradient at a time, would end up resident all the same.
"""

import mmap

from shardwise.kernels.heap import trim_heap


class Heap:
    """Trims only where the process would grow, since pages that are given back are slow to touch again."""

    def __init__(self, slack: int) -> None:
        self._slack, self._most_in_use = slack, 0

    def limit(self) -> None:
        if _resident() > self._most_in_use + self._slack:
            trim_heap()
            self._most_in_use = max(self._most_in_use, _resident())


def _resident() -> int:
    try:
        with open("/proc/self/statm", "rb") as file:
            return int(file.read().split()[1]) * mmap.PAGESIZE
    except OSError:
        return 0
