"""Gathers and reductions of offloaded shards. What came next last time is read while the model computes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

import torch

from shardwise.comm import Mesh
from shardwise.comm.transport import Gather, Work
from shardwise.kernels import sum_squares
from shardwise.train.offload import mover
from shardwise.train.offload.borrowing import Access, Borrowed, fetched
from shardwise.train.offload.residence import Residence
from shardwise.train.offload.stores import Region
from shardwise.train.offload.tensor import Offloaded
from shardwise.train.slots import Slot, Unit

_History = tuple[Unit | None, Unit | None]  # two units tell a forward pass from a backward one


class _ReadAhead:
    def __init__(self) -> None:
        self._history: _History = (None, None)
        self._successors: dict[_History, Unit | None] = {}
        self._started: dict[Unit, Borrowed] = {}

    def take(self, unit: Unit) -> Borrowed | None:
        self._successors[self._history], self._history = unit, (self._history[1], unit)
        borrowed = self._started.pop(unit, None)
        return None if borrowed is None or borrowed.loan.outdated else borrowed

    def refill(self, start: Callable[[Unit], Borrowed | None]) -> None:
        history, size, earlier, self._started = self._history, 0, self._started, {}
        while size < mover.AHEAD_BYTES:
            unit = self._successors.get(history)
            if unit is None or unit in self._started or unit is self._history[1]:
                return
            if (borrowed := earlier.pop(unit, None) or start(unit)) is None:
                return
            self._started[unit], history = borrowed, (history[1], unit)
            size += borrowed.loan.size

    def end(self) -> None:
        """Nothing that follows this point is worth reading before it."""
        if self._history != (None, None):
            self._successors[self._history] = None
        self._history, self._started = (None, None), {}


def _then(work: Work, finish: Callable[[], None], mesh: Mesh) -> Work:
    def wait() -> None:
        work.wait()
        finish()

    whole = Work(wait)
    if not mesh.data.overlaps:  # it is done, so the write need not wait for the next unit
        whole.wait()
    return whole


def all_gather(residence: Residence, mesh: Mesh, items: Sequence[Gather]) -> Work:
    """For the gathers outside a pass, in which the shard, or the shard and the whole around it, may be offloaded."""
    if not residence.active:
        return mesh.data.all_gather(items)
    items = [item for item in items if mesh.data.size > 1 or not isinstance(item.whole, Offloaded)]
    accesses = [access for shard, whole, _ in items for access in (Access(shard), Access(whole, False, True))]
    borrowed = Borrowed(residence.mover, accesses)
    lent = iter(borrowed.wait())
    work = mesh.data.all_gather([Gather(next(lent), next(lent), item.chunk) for item in items])
    return _then(work, borrowed.loan.give_back, mesh)


class WeightTraffic:
    def __init__(self, residence: Residence, mesh: Mesh) -> None:
        self._residence, self._mesh, self._ahead = residence, mesh, _ReadAhead()
        self.expire = self._ahead.end

    def gather(self, unit: Unit, wholes: Sequence[torch.Tensor]) -> Work:
        def start(shards: Sequence[torch.Tensor]) -> Work:
            return self._mesh.data.all_gather(list(map(Slot.gather_into, unit.slots, wholes, shards)))

        if not self._residence.active:
            return start([slot.working for slot in unit.slots])
        borrowed = self._ahead.take(unit) or self._borrow(unit)
        self._ahead.refill(self._borrow)
        return _then(start(borrowed.wait()), borrowed.loan.give_back, self._mesh)

    def _borrow(self, unit: Unit) -> Borrowed:
        return Borrowed(self._residence.mover, [Access(slot.working) for slot in unit.slots])


class GradientTraffic:
    """A failure here is kept for the step, which raises it on all ranks."""

    def __init__(self, residence: Residence, mesh: Mesh, reduced: Collection[Slot]) -> None:
        self._residence, self._mesh, self._reduced, self._ahead = residence, mesh, reduced, _ReadAhead()
        self.end_pass = self._ahead.end
        # The squares of each shard, summed on its way out, and the version of it that they are of.
        self._squares: dict[Slot, tuple[tuple[Region, int], list[torch.Tensor]]] = {}

    def reduce(self, unit: Unit, start: Callable[[Sequence[torch.Tensor]], Work]) -> Work:
        """`start` gets the unit's shards. Those that are not yet among the reduced ones hold any values."""
        slots = list(unit.trained)
        if not self._residence.active:
            return start([slot.grad for slot in slots])
        borrowed = self._ahead.take(unit)
        if borrowed is None or len(borrowed) != len(slots):
            borrowed = self._borrow(unit)
        self._ahead.refill(
            lambda unit: self._borrow(unit) if all(map(self._reduced.__contains__, unit.trained)) else None
        )
        shards, loan = borrowed.wait(check=False), borrowed.loan

        def finish() -> None:
            squares = list(map(self._sum_squares, slots, shards))
            loan.give_back()
            for slot, parts in zip(slots, squares, strict=True):
                if isinstance(slot.grad, Offloaded):
                    self._squares[slot] = _version(slot.grad), parts

        return _then(start(shards), finish, self._mesh)

    def sum_squares(self, slots: Sequence[Slot]) -> torch.Tensor | float:
        """This rank's share of the squared norm."""
        if not self._residence.active:
            return sum_squares([part for slot in slots for part in slot.counted_of(slot.grad)], self._mesh.device)
        parts = []
        for slot in slots:
            version, known = self._squares.get(slot, (None, []))
            current = isinstance(slot.grad, Offloaded) and version == _version(slot.grad)
            parts += known if current else self._sum_squares(slot, fetched(slot.grad))
        return sum(torch.stack(parts).tolist()) if parts else 0.0

    def _sum_squares(self, slot: Slot, shard: torch.Tensor) -> list[torch.Tensor]:
        return [sum_squares([part], self._mesh.device) for part in slot.counted_of(shard)]

    def _borrow(self, unit: Unit) -> Borrowed:
        return Borrowed(
            self._residence.mover, [Access(slot.grad, slot in self._reduced, True) for slot in unit.trained]
        )


def _version(tensor: Offloaded) -> tuple[Region, int]:
    return tensor.region, tensor.region.changes
