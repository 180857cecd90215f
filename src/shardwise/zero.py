"""Whole weights of a sharded model, for the length of a block."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch

from shardwise.train.sharding import Sharding, owner_of
from shardwise.train.slots import Slot
from shardwise.train.whole import gathered

__all__ = ["GatheredParameters"]


class GatheredParameters:
    """A collective context in which these parameters are whole, and any one rank may use them alone.

    At the end, the values on `modifier_rank` become every rank's. With no such rank, edits at stage 3 are dropped.
    Tensors that belong to no engine are passed over. `fwd_module` is accepted for DeepSpeed's sake and not needed.
    """

    def __init__(
        self,
        params: torch.Tensor | Iterable[torch.Tensor] | None,
        modifier_rank: int | None = None,
        fwd_module: torch.nn.Module | None = None,
        enabled: bool = True,
    ) -> None:
        self._modifier_rank = modifier_rank
        self._slots: dict[Sharding, dict[Slot, None]] = {}
        self._open: list[ExitStack] = []
        if params is None or not enabled:
            return
        for param in [params] if isinstance(params, torch.Tensor) else params:
            if (sharding := owner_of(param)) is not None:
                self._slots.setdefault(sharding, {})[sharding.slots[id(param)]] = None

    def __enter__(self) -> None:
        with ExitStack() as stack:
            for sharding, slots in self._slots.items():
                stack.enter_context(gathered(sharding, list(slots), self._modifier_rank))
            self._open.append(stack.pop_all())

    def __exit__(self, *exception: Any) -> None:
        self._open.pop().__exit__(*exception)
