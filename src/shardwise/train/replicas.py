"""Hybrid sharding: each group of ranks sums its own gradients, and the groups' sums meet only when they are read."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from shardwise.comm import Mesh
from shardwise.train.slots import Slot, Unit


class ReplicaSums:
    def __init__(self, units: Sequence[Unit], mesh: Mesh) -> None:
        self._units, self._mesh = units, mesh
        self.summed: set[Slot] = set()  # those whose shard holds the sum over all groups, and nothing newer

    def reopen(self, slot: Slot) -> bool:
        """Call this before a shard gets more. Returns whether what it holds still counts: a total does, only once."""
        counts = slot not in self.summed or self._mesh.replicas.rank == 0
        self.summed.discard(slot)
        return counts

    def add_up(self, reduced: Collection[Slot]) -> list[Slot]:
        """Collective. Sums the shards that any group has added to, and returns their slots."""
        if self._mesh.replicas.size == 1:
            return []
        slots = [slot for unit in self._units for slot in unit.trained]
        grown = self._mesh.on_any_rank([slot in reduced and slot not in self.summed for slot in slots])
        slots = [slot for slot, has_grown in zip(slots, grown, strict=True) if has_grown]
        for slot in slots:
            if not self.reopen(slot) or slot not in reduced:
                slot.own_of(slot.grad).zero_()
        self._mesh.sum_replicas(slot.own_of(slot.grad) for slot in slots)
        self.summed.update(slots)
        return slots
