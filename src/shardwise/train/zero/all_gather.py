"""The few buffers into which stage 3 gathers its units.

A buffer is overwritten only when no tensor refers to it, so a view that the model or autograd still holds never changes
under them. Until then it keeps its unit, which spares the next gather of that unit.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import torch

from shardwise.comm import Mesh
from shardwise.comm.buffers import Buffer, carve, packed_size
from shardwise.comm.transports.base import Work
from shardwise.errors import RankError, UsageError
from shardwise.torch_internals import version_of
from shardwise.train.offload.offloader import Offloader
from shardwise.train.offload.prefetch import ParamSwapper
from shardwise.train.offload.swap import Stored
from shardwise.train.zero.params import ShardedParam, Unit
from shardwise.train.zero.specs import whole_specs

SPARES = 3  # of one size: the unit in use, the next one, and one that autograd has yet to let go


def buffer_sizes(units: Iterable[Unit]) -> dict[Unit, int]:
    """The bytes of the buffers that each unit is gathered into. Units of about one size share their buffers."""
    needs = {unit: packed_size(whole_specs(unit.params)) for unit in units}
    sizes, size = {}, 0
    for unit, needed in sorted(needs.items(), key=lambda item: -item[1]):
        sizes[unit] = size = needed if 2 * needed <= size or not size else size
    return sizes


class UnshardedUnit(Buffer):
    unit: Unit

    def __init__(self, size: int, device: torch.device) -> None:
        super().__init__(size, device)
        self.wholes: dict[ShardedParam, torch.Tensor] = {}
        self.current = False  # whether it holds what the shards hold
        self.outdated = set[ShardedParam]()  # weights that have changed since, so that an edit here would undo that
        self._versions: list[int] = []
        self._work: Work | None = None

    def start(self, unit: Unit, swapper: ParamSwapper) -> None:
        self.unit, self.current, self.outdated = unit, False, set()
        self.wholes = dict(zip(unit.params, carve(self.memory, whole_specs(unit.params)), strict=True))
        self._versions = [version_of(whole) for whole in self.wholes.values()]  # in case the shards cannot be read
        self._work = swapper.gather(unit, list(self.wholes.values()))
        self.current = True

    def wait(self) -> None:
        if self._work is not None:
            self._work.wait()
            self._work = None
            self._versions = [version_of(whole) for whole in self.wholes.values()]

    @property
    def is_held(self) -> bool:
        return self._work is not None or self.users > len(self.wholes)

    def take_edits(self) -> list[tuple[ShardedParam, torch.Tensor]]:
        """The weights that were changed in place since the last call."""
        if self._work is not None:
            return []
        seen, self._versions = self._versions, [version_of(whole) for whole in self.wholes.values()]
        changes = zip(self.wholes, seen, self._versions, strict=True)
        edited = [sharded for sharded, old, new in changes if old != new]
        if late := self.outdated.intersection(edited):
            raise UsageError(
                f"A view of {late.pop().name} that a module kept from an earlier call was edited after the weight "
                "itself had changed. Take it from the weight again for each edit."
            )
        return [(sharded, self.wholes[sharded]) for sharded in edited]


class AllGatherBuffers:
    def __init__(self, units: Sequence[Unit], mesh: Mesh, offloader: Offloader) -> None:
        self._mesh, self._swapper = mesh, ParamSwapper(offloader)
        self._size_for = buffer_sizes(units)
        self._buffers: dict[int, UnshardedUnit] = {}  # by the address of their storage, the least recently used first
        self._history: tuple[Unit | None, Unit | None] = (None, None)
        self._in_backward = False
        self._successors: dict[tuple[bool, Unit | None, Unit | None], Unit | None] = {}
        self._in_use: UnshardedUnit | None = None
        self._prefetched: UnshardedUnit | None = None

    def __iter__(self) -> Iterator[UnshardedUnit]:
        return iter(self._buffers.values())

    def holding(self, storage_address: int) -> UnshardedUnit | None:
        return self._buffers.get(storage_address)

    def get(self, unit: Unit, backward: bool, in_pass: bool = True) -> UnshardedUnit:
        """The unit, gathered."""
        if not self._is_in_use(unit):
            missing, partners = self.claim(unit, backward, in_pass), self._mesh.partners
            # In a covered block, a partner that has it at hand must not go on to the next collective.
            if partners.size > 1 and partners.is_covered and len(set(partners.agree(unit.number, missing))) > 1:
                raise RankError(f"Only some ranks of a tensor-parallel group read {unit.name} here. Read it on all.")
            while units := missing():
                self._mesh.lockstep.gather(units[0], backward, in_pass)
        assert self._in_use is not None
        self._in_use.wait()
        return self._in_use

    def claim(self, unit: Unit, backward: bool, in_pass: bool = True) -> Callable[[], list[int]]:
        """Makes it the unit in use. Within a pass, the unit that followed it last time is prefetched.

        Returns a function that keeps those of the two that have come, and lists the others.
        """
        prefetches = in_pass and unit.overlaps
        upcoming = self._predict_after(unit, backward) if prefetches and not self._is_in_use(unit) else None

        def missing() -> list[int]:
            self._in_use, self._prefetched = self._find(unit), self._find(upcoming)
            if self._in_use is not None:
                self._buffers[self._in_use.address] = self._buffers.pop(self._in_use.address)
            held = {unit: self._in_use, upcoming: self._prefetched}
            return [each.number for each, buffer in held.items() if each is not None and buffer is None]

        return missing

    def serve(self, unit: Unit) -> None:
        """This rank's part in a gather that some rank asked for."""
        self.keep_edits()
        for gathered in self:
            if gathered is not self._prefetched:
                gathered.wait()
        target = self._idle_for(unit) or UnshardedUnit(self._size_for[unit], self._mesh.device)
        target.start(unit, self._swapper)
        self._buffers.pop(target.address, None)
        self._buffers[target.address] = target

    def spare(self, sharded: ShardedParam) -> torch.Tensor:
        """An uninitialized tensor like the parameter's whole weight, in a buffer that has served if there is one."""
        self.keep_edits()
        self._in_use = None
        gathered = self._idle_for(sharded.unit)
        if gathered is None:
            return sharded.working.new_empty(sharded.shape)
        gathered.current = False
        # With a storage of its own it cannot be taken for a weight, and it still counts as a user of the buffer.
        return torch.from_dlpack(carve(gathered.memory, [(sharded.shape, sharded.dtype)])[0])

    def end_pass(self) -> None:
        self._successors[self._in_backward, *self._history] = None
        self._history, self._in_use, self._prefetched = (None, None), None, None
        self.keep_edits()
        for gathered in self:
            gathered.wait()

    def keep_edits(self) -> None:
        """Carries in-place edits of gathered weights over to the shards."""
        for source in self:
            for sharded, whole in source.take_edits():
                for other in self._stale_copies(sharded):
                    if other is not source:
                        other.outdated.add(sharded)
                sharded.adopt(whole)

    def adopt(self, sharded: ShardedParam, whole: torch.Tensor) -> None:
        """Takes this rank's rows of `whole`, which need not differ. A buffer in which it lies stays current."""
        self.keep_edits()
        for gathered in self:
            if gathered.unit is sharded.unit and gathered.wholes[sharded].data_ptr() != whole.data_ptr():
                gathered.wait()  # a gather in flight reads the shard
                gathered.current = False
                gathered.outdated.add(sharded)
        # Comparing would make the host wait for a GPU, and writing would make an offloaded shard wait for a save.
        compare = whole.is_cpu or isinstance(sharded.working, Stored)
        if not compare or not torch.equal(sharded.kept_of(whole), sharded.working):
            sharded.adopt(whole)

    def give_up(self, sharded: ShardedParam) -> None:
        """Leaves the gathered copies of this weight to whoever still holds them."""
        self.keep_edits()
        self._stale_copies(sharded)

    def leaked(self) -> list[UnshardedUnit]:
        """Between passes: the current buffers on which a tensor still lies."""
        return [gathered for gathered in self if gathered.current and gathered.is_held]

    def expire(self, params: Collection[ShardedParam] = (), spares: int = SPARES) -> None:
        """Call this before the shards of `params` change."""
        self.end_pass()
        self._swapper.expire()
        kept, changing = dict.fromkeys(self._size_for.values(), spares), set(params)
        for gathered in self:
            gathered.current = False
            gathered.outdated |= changing.intersection(gathered.wholes)
        for gathered in list(self._idle()):
            kept[len(gathered.memory)] -= 1
            if kept[len(gathered.memory)] < 0:
                del self._buffers[gathered.address]

    def _stale_copies(self, sharded: ShardedParam) -> list[UnshardedUnit]:
        """Call this before the parameter's shard is written. Returns the buffers that hold its old value."""
        copies = [gathered for gathered in self if gathered.unit is sharded.unit]
        for gathered in copies:
            gathered.wait()  # a gather in flight reads the shard
            gathered.current = False
        return copies

    def _idle(self) -> Iterator[UnshardedUnit]:
        return (each for each in self if each is not self._in_use and each is not self._prefetched and not each.is_held)

    def _idle_for(self, unit: Unit) -> UnshardedUnit | None:
        return next((gathered for gathered in self._idle() if len(gathered.memory) == self._size_for[unit]), None)

    def _find(self, unit: Unit | None) -> UnshardedUnit | None:
        return next((each for each in reversed(self._buffers.values()) if each.unit is unit and each.current), None)

    def _is_in_use(self, unit: Unit) -> bool:
        return self._in_use is not None and self._in_use.unit is unit and self._in_use.current

    def _predict_after(self, unit: Unit, backward: bool) -> Unit | None:
        if backward != self._in_backward:
            self._history, self._in_backward = (None, None), backward
        # Two units of history, because a tied weight comes up twice, with different successors.
        self._successors[backward, *self._history] = unit
        self._history = (self._history[1], unit)
        return self._successors.get((backward, *self._history))
