"""The few buffers into which stage 3 gathers its units.

A buffer is overwritten only when no tensor refers to it, so a view that the model or autograd still holds never changes
under them. Until then it keeps its unit, which spares the next gather of that unit.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

import torch

from shardwise.comm import Mesh
from shardwise.comm.buffers import Buffer, Spec, carve, packed_size
from shardwise.comm.transport import Work
from shardwise.errors import UsageError
from shardwise.train.offload.borrowing import Stored
from shardwise.train.offload.residence import Residence
from shardwise.train.offload.traffic import WeightTraffic
from shardwise.train.slots import Slot, Unit

_SPARES = 3  # of one size: the unit in use, the next one, and one that autograd has yet to let go


def _specs(unit: Unit) -> list[Spec]:
    return [(slot.shape, slot.dtype) for slot in unit.slots]


class Gathered(Buffer):
    unit: Unit

    def __init__(self, size: int, device: torch.device) -> None:
        super().__init__(size, device)
        self.wholes: dict[Slot, torch.Tensor] = {}
        self.current = False  # whether it holds what the shards hold
        self.outdated: set[Slot] = set()  # weights that have changed since, so that an edit here would undo that
        self._versions: list[int] = []
        self._work: Work | None = None

    def start(self, unit: Unit, traffic: WeightTraffic) -> None:
        self.unit, self.current, self.outdated = unit, False, set()
        self.wholes = dict(zip(unit.slots, carve(self.memory, _specs(unit)), strict=True))
        self._versions = [whole._version for whole in self.wholes.values()]  # in case the shards cannot be read
        self._work = traffic.gather(unit, list(self.wholes.values()))
        self.current = True

    def wait(self) -> None:
        if self._work is not None:
            self._work.wait()
            self._work = None
            self._versions = [whole._version for whole in self.wholes.values()]

    @property
    def lent(self) -> bool:
        return self._work is not None or self.borrowers > len(self.wholes)

    def take_edits(self) -> list[tuple[Slot, torch.Tensor]]:
        """The weights that were changed in place since the last call."""
        if self._work is not None:
            return []
        seen, self._versions = self._versions, [whole._version for whole in self.wholes.values()]
        changes = zip(self.wholes, seen, self._versions, strict=True)
        edited = [slot for slot, old, new in changes if old != new]
        if late := self.outdated.intersection(edited):
            raise UsageError(
                f"A view of {late.pop().name} that a module kept from an earlier call was edited after the weight "
                "itself had changed. Take it from the weight again for each edit."
            )
        return [(slot, self.wholes[slot]) for slot in edited]


class GatherCache:
    def __init__(self, units: Sequence[Unit], mesh: Mesh, residence: Residence) -> None:
        self._mesh, self._traffic = mesh, WeightTraffic(residence, mesh)
        self._size_for: dict[Unit, int] = {}
        size = 0
        for needed, unit in sorted(((packed_size(_specs(unit)), unit) for unit in units), key=lambda pair: -pair[0]):
            size = needed if 2 * needed <= size or not size else size  # units of about one size share their buffers
            self._size_for[unit] = size
        self._buffers: dict[int, Gathered] = {}  # by the address of their storage, the least recently used first
        self._history: tuple[Unit | None, Unit | None] = (None, None)
        self._in_backward = False
        self._successors: dict[tuple[bool, Unit | None, Unit | None], Unit | None] = {}
        self._in_use: Gathered | None = None
        self._prefetched: Gathered | None = None

    def __iter__(self) -> Iterator[Gathered]:
        return iter(self._buffers.values())

    def holding(self, storage_address: int) -> Gathered | None:
        return self._buffers.get(storage_address)

    def get(self, unit: Unit, in_backward: bool, in_pass: bool = True) -> Gathered:
        """The unit, gathered. Within a pass, the gather of the unit that followed it last time starts too."""
        if self._in_use is not None and self._in_use.unit is unit and self._in_use.current:
            return self._in_use
        self._in_use = None
        gathered = self._in_use = self._find(unit) or self._request(unit, in_backward)
        gathered.wait()
        self._buffers[gathered.storage._cdata] = self._buffers.pop(gathered.storage._cdata)
        if in_pass and self._mesh.data.overlaps:
            self._prefetch_after(unit, in_backward)
        return gathered

    def serve(self, unit: Unit) -> None:
        """This rank's part in a gather that some rank asked for."""
        self.keep_edits()
        for gathered in self:
            if gathered is not self._prefetched:
                gathered.wait()
        target = self._idle_for(unit) or Gathered(self._size_for[unit], self._mesh.device)
        target.start(unit, self._traffic)
        self._buffers.pop(target.storage._cdata, None)
        self._buffers[target.storage._cdata] = target

    def spare(self, slot: Slot) -> torch.Tensor:
        """An uninitialized tensor like the slot's whole weight, in a buffer that has served if there is one."""
        self.keep_edits()
        self._in_use = None
        gathered = self._idle_for(slot.unit)
        if gathered is None:
            return slot.working.new_empty(slot.shape)
        gathered.current = False
        # With a storage of its own it cannot be taken for a weight, and it still counts as a borrower.
        return torch.from_dlpack(carve(gathered.memory, [(slot.shape, slot.dtype)])[0])

    def end_pass(self) -> None:
        self._successors[self._in_backward, *self._history] = None
        self._history, self._in_use, self._prefetched = (None, None), None, None
        self.keep_edits()
        for gathered in self:
            gathered.wait()

    def keep_edits(self) -> None:
        """Carries in-place edits of gathered weights over to the shards."""
        for source in self:
            for slot, whole in source.take_edits():
                for other in self._stale_copies(slot):
                    if other is not source:
                        other.outdated.add(slot)
                slot.adopt(whole)

    def adopt(self, slot: Slot, whole: torch.Tensor) -> None:
        """Takes this rank's rows of `whole`, which need not differ. A buffer in which it lies stays current."""
        self.keep_edits()
        for gathered in self:
            if gathered.unit is slot.unit and gathered.wholes[slot].data_ptr() != whole.data_ptr():
                gathered.wait()  # a gather in flight reads the shard
                gathered.current = False
                gathered.outdated.add(slot)
        # Comparing would make the host wait for a GPU, and writing would make an offloaded shard wait for a save.
        compare = whole.is_cpu or isinstance(slot.working, Stored)
        if not compare or not torch.equal(slot.kept_of(whole), slot.working):
            slot.adopt(whole)

    def give_up(self, slot: Slot) -> None:
        """Leaves the gathered copies of this weight to whoever still holds them."""
        self.keep_edits()
        self._stale_copies(slot)

    def leaked(self) -> list[Gathered]:
        """Between passes: the current buffers on which a tensor still lies."""
        return [gathered for gathered in self if gathered.current and gathered.lent]

    def expire(self, slots: Collection[Slot] = (), spares: int = _SPARES) -> None:
        """Call this before the shards of `slots` change."""
        self.end_pass()
        self._traffic.expire()
        kept, changing = dict.fromkeys(self._size_for.values(), spares), set(slots)
        for gathered in self:
            gathered.current = False
            gathered.outdated |= changing.intersection(gathered.wholes)
        for gathered in list(self._idle()):
            kept[len(gathered.memory)] -= 1
            if kept[len(gathered.memory)] < 0:
                del self._buffers[gathered.storage._cdata]

    def _stale_copies(self, slot: Slot) -> list[Gathered]:
        """Call this before the slot's shard is written. Returns the buffers that hold its old value."""
        copies = [gathered for gathered in self if gathered.unit is slot.unit]
        for gathered in copies:
            gathered.wait()  # a gather in flight reads the shard
            gathered.current = False
        return copies

    def _idle(self) -> Iterator[Gathered]:
        return (each for each in self if each is not self._in_use and each is not self._prefetched and not each.lent)

    def _idle_for(self, unit: Unit) -> Gathered | None:
        return next((gathered for gathered in self._idle() if len(gathered.memory) == self._size_for[unit]), None)

    def _find(self, unit: Unit) -> Gathered | None:
        return next((each for each in reversed(self._buffers.values()) if each.unit is unit and each.current), None)

    def _request(self, unit: Unit, in_backward: bool) -> Gathered:
        self._mesh.lockstep.gather(unit.number, in_backward)
        gathered = self._find(unit)
        assert gathered is not None
        return gathered

    def _prefetch_after(self, unit: Unit, in_backward: bool) -> None:
        if in_backward != self._in_backward:
            self._history, self._in_backward = (None, None), in_backward
        # Two units of history, because a tied weight comes up twice, with different successors.
        self._successors[in_backward, *self._history] = unit
        self._history = (self._history[1], unit)
        upcoming = self._successors.get((in_backward, *self._history))
        self._prefetched = None
        if upcoming is not None:
            self._prefetched = self._find(upcoming) or self._request(upcoming, in_backward)
