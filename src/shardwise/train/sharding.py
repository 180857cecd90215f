"""One ZeRO mechanism. The stage says only which of optimizer state, gradients and parameters stay sharded."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from shardwise.comm import Mesh
from shardwise.comm.lockstep import Pause
from shardwise.comm.transport import Gather, Work
from shardwise.config import Config
from shardwise.errors import UsageError
from shardwise.train.gradients import Gradients
from shardwise.train.placement import add_masters
from shardwise.train.slots import Slot, Unit
from shardwise.train.stage3 import Stage3

_owners: weakref.WeakValueDictionary[int, Sharding] = weakref.WeakValueDictionary()


def owner_of(param: torch.Tensor) -> Sharding | None:
    return _owners.get(id(param))


class Sharding:
    """A placed model on this rank. Constructing it is collective."""

    def __init__(
        self, model: nn.Module, blocks: Mapping[str, nn.Module], units: Sequence[Unit], mesh: Mesh, config: Config
    ) -> None:
        self.units, self.mesh, self.stage = units, mesh, config.stage
        self.slots = {id(slot.param): slot for unit in units for slot in unit.slots}
        self.optimizer: torch.optim.Optimizer | None = None
        self.released = False
        self.loss_scale = 1.0  # what the gradients in the shards are still multiplied by
        self._first_number = mesh.lockstep.register(self, len(units))
        for number, unit in enumerate(units, self._first_number):
            unit.number = number
        self._in_engine_backward = False
        self._watched_backwards: set[int] = set()
        self.gradients = Gradients(units, mesh, not config.communicate_in_fp32, self._watch_backward)
        self.stage3 = Stage3(model, blocks, units, mesh, self._watch_backward) if self.stage == 3 else None
        # Below stage 3: each parameter's own storage, and its version when the engine last wrote to it.
        self._wholes = {} if self.stage3 else {slot: slot.param.data for slot in self.slots.values()}
        self._versions: dict[Slot, int] = {}
        self.publish(list(self.slots.values()))
        for unit in units:
            self.gradients.track(unit, [slot for slot in unit.slots if slot.trained])
        _owners.update(dict.fromkeys(self.slots, self))

    def serve_gather(self, unit: int) -> None:
        assert self.stage3 is not None
        self.stage3.cache.serve(self.units[unit - self._first_number])

    def serve_reduce(self, unit: int) -> None:
        self.gradients.serve(self.units[unit - self._first_number])

    def release(self) -> None:
        self.released = True
        self.gradients.unhook()

    def start_training(self, slots: Iterable[Slot]) -> None:
        """Gives weights that were frozen until now a master copy and a gradient shard."""
        for slot in slots:
            add_masters([slot], self.mesh.device)
            self.gradients.track(slot.unit, [slot])

    def backward(self, loss: torch.Tensor, retain_graph: bool) -> None:
        self._in_engine_backward = True
        try:
            loss.backward(retain_graph=retain_graph)
        finally:
            self._in_engine_backward = False
        self._end_backward()

    def keep_edits(self) -> None:
        """Brings what the user has done to the whole weights into the shards and master copies."""
        if self.stage3 is not None:
            self.stage3.cache.keep_edits()
        for slot, whole in self._wholes.items():
            param = slot.param
            if param.data_ptr() != whole.data_ptr():
                if (param.shape, param.dtype, param.device) != (whole.shape, whole.dtype, whole.device):
                    raise UsageError(
                        f"{slot.name} changed its shape, dtype or device after initialize. Change the model first, "
                        "and choose the precision in the config."
                    )
                param.data = whole.copy_(param.data)
            elif param._version == self._versions[slot]:
                continue
            slot.adopt(whole)
            self._versions[slot] = param._version

    @contextmanager
    def changing(self, slots: Sequence[Slot]) -> Iterator[None]:
        """Collective. In this block each rank writes the `master` and `working` of these slots."""
        if self.stage3 is None:
            self.keep_edits()
        else:
            self.stage3.cache.expire()
            self.stage3.saved.updates += 1
        with torch.no_grad():
            yield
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
        self._versions.update((slot, slot.param._version) for slot in slots)

    def all_gather(self, slots: Sequence[Slot], item_for: Callable[[Slot], Gather]) -> None:
        """Collective. One gather a unit, the next one starting before the last is waited for."""
        if not slots:
            return
        self.mesh.sync(f"gathering {slots[0].name} and {len(slots) - 1} more")
        previous = Work()
        for _, members in itertools.groupby(slots, lambda slot: slot.unit):
            work = self.mesh.data.all_gather([item_for(slot) for slot in members])
            previous.wait()
            previous = work
        previous.wait()

    def _watch_backward(self) -> None:
        """A plain `loss.backward()` has to end as the engine's does."""
        task = torch._C._current_graph_task_id()
        if not self._in_engine_backward and task not in self._watched_backwards:
            self._watched_backwards.add(task)
            torch.autograd.Variable._execution_engine.queue_callback(self._end_backward)

    def _end_backward(self) -> None:
        self._watched_backwards.discard(torch._C._current_graph_task_id())
        if not self.gradients.deferred:
            self.gradients.flush()
        self.mesh.lockstep.pause(Pause.AFTER_BACKWARD)
        self.gradients.wait()
        if self.stage3 is not None:
            self.stage3.cache.end_pass()
