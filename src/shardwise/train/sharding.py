"""One ZeRO mechanism. The stage says only which of optimizer state, gradients and parameters stay sharded."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from shardwise.comm import Mesh
from shardwise.comm.buffers import Staging, carve
from shardwise.comm.lockstep import Pause
from shardwise.comm.transport import Gather, Work
from shardwise.config import Config
from shardwise.train.gradients import Gradients
from shardwise.train.offload.residence import Residence
from shardwise.train.offload.traffic import all_gather
from shardwise.train.placement import add_masters
from shardwise.train.slots import Slot, Unit
from shardwise.train.stage3 import Stage3
from shardwise.train.vocabulary import hook_tables

_owners: weakref.WeakValueDictionary[int, Sharding] = weakref.WeakValueDictionary()


def owner_of(param: torch.Tensor) -> Sharding | None:
    return _owners.get(id(param))


def _borrow_whole(staging: Staging, slot: Slot) -> torch.Tensor:
    return carve(staging.borrow(slot.numel * slot.dtype.itemsize), [(slot.shape, slot.dtype)])[0]


class Sharding:
    """A placed model on this rank. Constructing it is collective."""

    _engine_backwards = 0  # under way, of any engine: one loss may reach several

    def __init__(
        self,
        model: nn.Module,
        blocks: Mapping[str, nn.Module],
        units: Sequence[Unit],
        mesh: Mesh,
        config: Config,
        residence: Residence,
    ) -> None:
        self.units, self.mesh, self.stage, self.residence = units, mesh, config.stage, residence
        self.slots = {id(slot.param): slot for unit in units for slot in unit.slots}
        self.optimizer: torch.optim.Optimizer | None = None
        self.released = False
        self.attachments: list[Any] = []  # what the engine has put on the model and optimizer; each has `remove`
        self.loss_scale = 1.0  # what the gradients in the shards are still multiplied by
        # Collective. Writes the `working` of slots that have a `rounding`, from their `precise`.
        self.round_weights: Callable[[Sequence[Slot]], None] | None = None
        self._first_number = mesh.lockstep.register(self, len(units), mesh.neighbours)
        for number, unit in enumerate(units, self._first_number):
            unit.number = number
        self._in_engine_backward = False
        self._watched_backwards: set[int] = set()
        self.gradients = Gradients(units, mesh, residence, not config.communicate_in_fp32, self._watch_backward)
        self.stage3 = Stage3(model, blocks, units, mesh, residence, self._watch_backward) if self.stage == 3 else None
        self._wholes = {} if self.stage3 else {slot: slot.param.data for slot in self.slots.values()}
        self.publish(list(self.slots.values()))
        for unit in units:
            self.gradients.track(unit, [slot for slot in unit.slots if slot.trained])
        if mesh.device.type == "cpu":
            spare = self.stage3.cache.spare if self.stage3 else functools.partial(_borrow_whole, Staging(mesh.device))
            self.attachments += hook_tables(model, blocks, units, spare)
        _owners.update(dict.fromkeys(self.slots, self))

    def serve_gather(self, unit: int) -> None:
        assert self.stage3 is not None
        self.stage3.cache.serve(self.units[unit - self._first_number])

    def serve_reduce(self, unit: int) -> None:
        self.gradients.serve(self.units[unit - self._first_number])

    def release(self) -> None:
        self.released = True
        self.gradients.unhook()
        while self.attachments:
            self.attachments.pop().remove()

    @contextmanager
    def state_as_shards(self) -> Iterator[None]:
        """In this block `optimizer.state` holds this rank's shards."""
        yield

    def start_training(self, slots: Sequence[Slot]) -> None:
        """Collective. Gives weights that were frozen until now a master copy and a gradient shard."""
        if slots:  # a rank that is still reducing must not find a unit grown
            self.gradients.finish(f"unfreezing {slots[0].name} and {len(slots) - 1} more")
        for slot in slots:
            add_masters([slot], self.residence)
            self.gradients.track(slot.unit, [slot])

    def drop_uncommitted_gradients(self) -> None:
        self.gradients.drop_uncommitted()

    def backward(self, loss: torch.Tensor, retain_graph: bool) -> None:
        self.gradients.hook_last()
        self._in_engine_backward = True
        Sharding._engine_backwards += 1
        try:
            loss.backward(retain_graph=retain_graph)
        finally:
            Sharding._engine_backwards -= 1
            self._in_engine_backward = False
        self._end_backward()

    def keep_edits(self, slots: Iterable[Slot] | None = None, updating: bool = False) -> None:
        """Brings what the user has done to these whole weights, or to all, into the shards and master copies."""
        if self.stage3 is not None:
            self.stage3.cache.keep_edits()
            return
        for slot in self._wholes if slots is None else slots:
            if slot.param.data_ptr() != self._wholes[slot].data_ptr() or not slot.param.is_contiguous():
                self._follow_new_storage(slot)
            if not (updating and self.residence.adopts_in_update(slot)):
                slot.keep_edits(slot.working)  # edits through `.data` leave no other trace

    def _follow_new_storage(self, slot: Slot) -> None:
        """After `p.data = other`. The old storage is left alone: it may be the user's backup."""
        slot.check_like(slot.param)
        slot.param.data = self._wholes[slot] = slot.param.data.contiguous()
        slot.working = slot.kept_of(self._wholes[slot])
        if slot.trained and not slot.needs_separate_master:
            slot.master = slot.working

    @contextmanager
    def changing(self, slots: Sequence[Slot], updating: bool = False) -> Iterator[None]:
        """Collective. In this block each rank writes the `master` and `working` of these slots.

        `updating` says that the `Updater` does so.
        """
        if self.stage3 is None:
            self.keep_edits(slots, updating)
        else:
            self.stage3.cache.expire(slots)
            self.stage3.saved.updates += 1
        with torch.no_grad():
            yield
            if self.round_weights is not None:
                self.round_weights([slot for slot in slots if slot.rounding is not None])
        self.publish(slots)

    def publish(self, slots: Sequence[Slot]) -> None:
        """Collective. Lets the model see the ranks' new `working` rows."""
        torch.clear_autocast_cache()
        if self.stage3 is not None:
            pinned = self.stage3.pinned
            self.all_gather([slot for slot in slots if slot in pinned], lambda s: s.gather_into(pinned[s], s.working))
            return
        if self.stage > 0:
            self.all_gather(slots, lambda slot: slot.gather_into(self._wholes[slot], slot.working))
        # The engine writes behind autograd's back, which must still refuse a graph from before the write.
        torch.autograd.graph.increment_version([slot.param for slot in slots])

    def all_gather(self, slots: Sequence[Slot], item_for: Callable[[Slot], Gather]) -> None:
        """Collective. One gather a unit, the next one starting before the last is waited for."""
        if not slots:
            return
        self.mesh.sync(f"gathering {slots[0].name} and {len(slots) - 1} more")
        with self.mesh.lockstep.committed():
            previous = Work()
            for _, members in itertools.groupby(slots, lambda slot: slot.unit):
                work = all_gather(self.residence, self.mesh, [item_for(slot) for slot in members])
                previous.wait()
                previous = work
            previous.wait()

    def _watch_backward(self) -> bool:
        """A plain `loss.backward()` has to end as the engine's does. Returns whether an engine started this one."""
        task = torch._C._current_graph_task_id()
        if not self._in_engine_backward and task not in self._watched_backwards:
            self._watched_backwards.add(task)
            torch.autograd.Variable._execution_engine.queue_callback(self._end_backward)
        return Sharding._engine_backwards > 0

    def _end_backward(self) -> None:
        self._watched_backwards.discard(torch._C._current_graph_task_id())
        if not self.gradients.deferred:
            self.gradients.flush()
        self.mesh.lockstep.pause(Pause.AFTER_BACKWARD)
        self.gradients.wait()
        if self.stage3 is not None:
            self.stage3.cache.end_pass()
