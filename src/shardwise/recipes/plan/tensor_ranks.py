"""The first rank of a tensor-parallel group whose other ranks do not exist."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import torch

from shardwise.comm import Group
from shardwise.recipes.plan.ledger import Ledger


class _Counter:
    """As much of a transport and of `Partners` as a group uses. It counts what a ring would send."""

    rank, is_covered = 0, False

    def __init__(self, size: int) -> None:
        self.size, self.sent, self.ledger = size, 0, Ledger()
        self.users = set[Group]()

    def agree(self, value: int) -> list[int]:
        return [value]

    def committed(self) -> AbstractContextManager[None]:
        return nullcontext()

    def all_reduce(self, tensor: torch.Tensor, op: str = "sum") -> None:
        self.sent += self.ledger.repeats * 2 * tensor.nbytes * (self.size - 1) // self.size

    def stack(self, tensor: torch.Tensor) -> torch.Tensor:
        self.sent += self.ledger.repeats * tensor.nbytes * (self.size - 1)
        return tensor.new_empty(self.size, *tensor.shape)


class CountingGroup(Group):
    def __init__(self, size: int) -> None:
        self.counter = _Counter(size)
        stand_in = cast(Any, self.counter)
        super().__init__(stand_in, stand_in)
