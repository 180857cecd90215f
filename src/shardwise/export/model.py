"""What lets an export fail on one rank without a hang: its gathering runs to the end."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from typing import Self

import torch


class FetchQueue:
    """Collective fetches in a known order. Leaving the block makes those that are left, so that no rank waits."""

    def __init__(self, names: Iterable[str], fetch: Callable[[str], torch.Tensor]) -> None:
        self._pending, self._fetch = deque(names), fetch

    def fetch(self, name: str) -> torch.Tensor:
        try:
            self._pending.popleft()
            return self._fetch(name)
        except BaseException:
            self._pending.clear()  # the collective itself is broken, so nobody is waiting
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        while self._pending and (kind is None or issubclass(kind, Exception)):
            self.fetch(self._pending[0])
