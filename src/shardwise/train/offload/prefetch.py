"""Gathers and reductions of offloaded shards. What came next last time is prefetched while the model computes."""

from collections.abc import Callable, Collection, Iterable, Sequence

import torch

from shardwise.comm import Mesh
from shardwise.comm.transports.base import Gather, Work
from shardwise.kernels import sum_squares
from shardwise.train.offload import swapper
from shardwise.train.offload.offloader import Offloader
from shardwise.train.offload.stores import StoreRegion
from shardwise.train.offload.swap import Access, Swap, fetched
from shardwise.train.offload.tensor import Offloaded
from shardwise.train.zero.params import ShardedParam, Unit, by_group

_History = tuple[Unit | None, Unit | None]  # two units tell a forward pass from a backward one


class _Prefetcher:
    def __init__(self) -> None:
        self._history: _History = (None, None)
        self._successors: dict[_History, Unit | None] = {}
        self._started: dict[Unit, Swap] = {}

    def take(self, unit: Unit) -> Swap | None:
        self._successors[self._history], self._history = unit, (self._history[1], unit)
        swap = self._started.pop(unit, None)
        return None if swap is None or swap.outdated else swap

    def refill(self, start: Callable[[Unit], Swap | None]) -> None:
        history, size, earlier, self._started = self._history, 0, self._started, {}
        while size < swapper.AHEAD_BYTES:
            unit = self._successors.get(history)
            if unit is None or unit in self._started or unit is self._history[1]:
                return
            if (swap := earlier.pop(unit, None) or start(unit)) is None:
                return
            self._started[unit], history = swap, (history[1], unit)
            size += swap.size

    def end(self) -> None:
        """Nothing that follows this point is worth reading before it."""
        if self._history != (None, None):
            self._successors[self._history] = None
        self._history, self._started = (None, None), {}


def _then(work: Work, finish: Callable[[], None], params: Sequence[ShardedParam]) -> Work:
    def wait() -> None:
        work.wait()
        finish()

    whole = Work(wait)
    if not any(sharded.groups.shards.overlaps for sharded in params):
        whole.wait()  # it is done, so the write need not wait for the next unit
    return whole


def _all_gather(params: Sequence[ShardedParam], items: Iterable[Gather]) -> Work:
    return by_group(params, items, lambda groups, items: groups.shards.all_gather(items))


def all_gather(
    offloader: Offloader, params: Sequence[ShardedParam], item_for: Callable[[ShardedParam], Gather]
) -> Work:
    """For the gathers outside a pass, in which the shard, or the shard and the whole around it, may be offloaded."""
    items = {sharded: item_for(sharded) for sharded in params}
    if not offloader.active:
        return _all_gather(params, items.values())
    params = [each for each in params if each.groups.shards.size > 1 or not isinstance(items[each].whole, Offloaded)]
    accesses = [
        access for each in params for access in (Access(items[each].shard), Access(items[each].whole, False, True))
    ]
    swap = Swap(offloader.swapper, accesses)
    plain = iter(swap.wait())
    work = _all_gather(params, [Gather(next(plain), next(plain), items[each].chunk) for each in params])
    return _then(work, swap.swap_out, params)


class ParamSwapper:
    def __init__(self, offloader: Offloader) -> None:
        self._offloader, self._prefetcher = offloader, _Prefetcher()
        self.expire = self._prefetcher.end

    def gather(self, unit: Unit, wholes: Sequence[torch.Tensor]) -> Work:
        def start(shards: Sequence[torch.Tensor]) -> Work:
            return _all_gather(unit.params, map(ShardedParam.gather_into, unit.params, wholes, shards))

        if not self._offloader.active:
            return start([sharded.working for sharded in unit.params])
        swap = self._prefetcher.take(unit) or self._swap_in(unit)
        self._prefetcher.refill(self._swap_in)
        return _then(start(swap.wait()), swap.swap_out, unit.params)

    def _swap_in(self, unit: Unit) -> Swap:
        return Swap(self._offloader.swapper, [Access(sharded.working) for sharded in unit.params])


class GradSwapper:
    """A failure here is kept for the step, which raises it on all ranks."""

    def __init__(self, offloader: Offloader, mesh: Mesh, reduced: Collection[ShardedParam]) -> None:
        self._offloader, self._mesh, self._reduced, self._prefetcher = offloader, mesh, reduced, _Prefetcher()
        self.end_pass = self._prefetcher.end
        # The squares of each shard, summed on its way out, and the version of it that they are of.
        self._squares: dict[ShardedParam, tuple[tuple[StoreRegion, int], list[torch.Tensor]]] = {}

    def reduce(self, unit: Unit, start: Callable[[Sequence[torch.Tensor]], Work]) -> Work:
        """`start` gets the unit's shards. Those that are not yet among the reduced ones hold any values."""
        params = list(unit.trained)
        if not self._offloader.active:
            return start([sharded.grad for sharded in params])
        swap = self._prefetcher.take(unit)
        if swap is None or len(swap.accesses) != len(params):
            swap = self._swap_in(unit)
        self._prefetcher.refill(
            lambda unit: self._swap_in(unit) if all(map(self._reduced.__contains__, unit.trained)) else None
        )
        shards = swap.wait(check=False)

        def finish() -> None:
            squares = list(map(self._sum_squares, params, shards))
            swap.swap_out()
            for sharded, parts in zip(params, squares, strict=True):
                if isinstance(sharded.grad, Offloaded):
                    self._squares[sharded] = _version(sharded.grad), parts

        return _then(start(shards), finish, params)

    def sum_squares(self, params: Sequence[ShardedParam]) -> torch.Tensor | float:
        """This rank's share of the squared norm."""
        if not self._offloader.active:
            return sum_squares([part for each in params for part in each.counted_of(each.grad)], self._mesh.device)
        parts = []
        for sharded in params:
            version, known = self._squares.get(sharded, (None, []))
            current = isinstance(sharded.grad, Offloaded) and version == _version(sharded.grad)
            parts += known if current else self._sum_squares(sharded, fetched(sharded.grad))
        return sum(torch.stack(parts).tolist()) if parts else 0.0

    def _sum_squares(self, sharded: ShardedParam, shard: torch.Tensor) -> list[torch.Tensor]:
        return [sum_squares([part], self._mesh.device) for part in sharded.counted_of(shard)]

    def _swap_in(self, unit: Unit) -> Swap:
        accesses = [Access(sharded.grad, sharded in self._reduced, True) for sharded in unit.trained]
        return Swap(self._offloader.swapper, accesses)


def _version(tensor: Offloaded) -> tuple[StoreRegion, int]:
    return tensor.region, tensor.region.changes
