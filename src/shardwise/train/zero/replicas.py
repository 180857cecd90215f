"""Hybrid sharding: each group of ranks sums its own gradients, and the groups' sums meet only when they are read."""

from collections.abc import Collection, Sequence

from shardwise.comm import Mesh
from shardwise.train.zero.params import ShardedParam, Unit


class ReplicaSums:
    def __init__(self, units: Sequence[Unit], mesh: Mesh) -> None:
        self._units, self._mesh = units, mesh
        self.summed: set[ShardedParam] = set()  # those whose shard holds the sum over all groups, and nothing newer

    def reopen(self, sharded: ShardedParam) -> bool:
        """Call this before a shard gets more. Returns whether what it holds still counts: a total does, only once."""
        counts = sharded not in self.summed or sharded.groups.replicas.rank == 0
        self.summed.discard(sharded)
        return counts

    def add_up(self, reduced: Collection[ShardedParam]) -> list[ShardedParam]:
        """Collective. Sums the shards that any group has added to, and returns their parameters."""
        params = [sharded for unit in self._units for sharded in unit.trained if sharded.groups.replicas.size > 1]
        if not params:
            return []
        grown = self._mesh.on_any_rank([sharded in reduced and sharded not in self.summed for sharded in params])
        params = [sharded for sharded, has_grown in zip(params, grown, strict=True) if has_grown]
        for sharded in params:
            if not self.reopen(sharded) or sharded not in reduced:
                sharded.own_of(sharded.grad).zero_()
        with self._mesh.lockstep.committed():
            for groups in dict.fromkeys(sharded.groups for sharded in params):
                groups.replicas.add_up(each.own_of(each.grad) for each in params if each.groups is groups)
        self.summed.update(params)
        return params
