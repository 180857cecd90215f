"""The most that comes and goes within a micro-batch, from a rehearsal's allocations."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch

from shardwise.recipes.plan.ledger import Allocation
from shardwise.recipes.plan.rehearsal import Rehearsal

# glibc maps larger blocks by themselves, and returns them. Smaller ones share a heap, which seldom shrinks.
_HEAP_LIMIT = 32 << 20
# The graph's nodes settle in what a forward pass frees, so that this share of it is too broken up to serve again.
_LOST_TO_HOLES = 0.25


@dataclass(frozen=True)
class Transient:
    activations: int
    gradients: int  # whole ones, on their way to the shards
    holes: int = 0  # in a CPU rank's heap
    heap: int = 0  # the part of the first two that stays with the process
    on_host: int = 0  # a GPU's activations

    def offloaded(self, rehearsal: Rehearsal) -> Transient:
        """What the inner blocks keep is on the host, but for one's, which stands for those in transit."""
        held = Counter[Allocation]()
        for allocation, change in rehearsal.events[: rehearsal.forward_events]:
            held[allocation] += change
        moved = min(self.activations, sum(each.size * (each.copies - 1) for each in +held))
        return replace(self, activations=self.activations - moved, on_host=moved)

    def with_export(self, size: int) -> Transient:
        """The export comes when the activations are gone, so it counts only where it is larger."""
        return replace(self, activations=max(self.activations, size + self.heap - self.gradients))


def transient_of(rehearsal: Rehearsal, on_gpu: bool, table_size: int) -> Transient:
    if on_gpu:
        return Transient(*_peak(rehearsal.events))
    # A large embedding's gradient goes into a buffer that is counted elsewhere.
    lookup = torch.ops.aten.embedding_dense_backward if table_size else None
    events = [event for event in rehearsal.events if event[0].made_by is not lookup]
    small = _peak(event for event in events if event[0].size < _HEAP_LIMIT)
    large = _peak(event for event in events if event[0].size >= _HEAP_LIMIT)
    freed = (each for each, change in rehearsal.events[: rehearsal.forward_events] if change < 0)
    churn = sum(each.size * each.times for each in freed if each.size < _HEAP_LIMIT)
    return Transient(small[0] + large[0], small[1] + large[1], round(_LOST_TO_HOLES * churn), sum(small))


def _peak(events: Iterable[tuple[Allocation, int]]) -> tuple[int, int]:
    """Activations and gradients, at the moment when their sum is greatest."""
    held, most = [0, 0], (0, 0)
    for allocation, change in events:
        held[allocation.is_gradient] += change * allocation.size * allocation.copies
        if sum(held) > sum(most):
            most = held[0], held[1]
    return most
