"""Takes each whole gradient from `p.grad` as autograd finishes it, and reduces it into the ranks' shards.

Shards accumulate, so reducing a unit early, twice, or with gradients missing costs time and never changes the sum.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from shardwise.comm import Mesh
from shardwise.comm.buffers import zeros_back_to_back
from shardwise.comm.transport import Reduce, Work
from shardwise.kernels import sum_squares, wide_dtype
from shardwise.train.slots import Slot, Unit

_MAX_INCOMPLETE_UNITS = 2  # beyond this, the oldest is taken to have unused parameters and is not waited for


class Gradients:
    def __init__(self, units: Sequence[Unit], mesh: Mesh, may_round: bool, on_backward: Callable[[], None]) -> None:
        self._units, self._mesh, self._may_round, self._on_backward = units, mesh, may_round, on_backward
        self.scale = 1.0  # applied to the sum over the ranks
        self.deferred = False  # while true, whole gradients add up in `p.grad`
        self._arrived: dict[Unit, set[Slot]] = {}
        self._reduced: set[Slot] = set()  # the slots whose shard holds a sum; the same on every rank
        self._contributed: set[Slot] = set()  # those for which this rank had a gradient
        self._in_flight = Work()
        self._hooks: list[RemovableHandle] = []

    def track(self, unit: Unit, slots: Sequence[Slot]) -> None:
        shards = zeros_back_to_back([(slot.kept_shape, wide_dtype(slot.dtype)) for slot in slots], self._mesh.device)
        for slot, shard in zip(slots, shards, strict=True):
            slot.grad = shard
            unit.trained.append(slot)
            self._hooks.append(slot.param.register_post_accumulate_grad_hook(functools.partial(self._arrive, slot)))

    @property
    def pending(self) -> bool:
        """Whether this rank holds gradients that no update has used. If not, the shards are free as scratch memory."""
        return bool(self._reduced) or any(slot.param.grad is not None for unit in self._units for slot in unit.trained)

    def unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def serve(self, unit: Unit) -> None:
        """This rank's part in a reduction that some rank asked for."""
        self._in_flight.wait()
        self._arrived.pop(unit, None)
        items = []
        for slot in unit.trained:
            whole, slot.param.grad = slot.param.grad, None
            if whole is not None:
                whole = whole.detach().to_dense().to(slot.dtype).resolve_conj().contiguous()
                self._contributed.add(slot)
            shard, accumulate = slot.own_of(slot.grad), slot in self._reduced
            items.append(Reduce(whole, shard, slot.chunk, slot.numel, slot.dtype, accumulate, self._may_round))
        self._reduced.update(unit.trained)
        self._in_flight = self._mesh.data.reduce_scatter(items, self.scale)

    def flush(self) -> None:
        """Asks for the reduction of whatever this rank still holds."""
        for unit in reversed(self._units):
            if any(slot.param.grad is not None for slot in unit.trained):
                self._mesh.lockstep.reduce(unit.number)

    def wait(self) -> None:
        self._in_flight.wait()

    def finish(self, label: str) -> None:
        """Collective. Afterwards the shards hold every gradient that any rank has computed."""
        self.flush()
        self._mesh.sync(label)
        self.wait()

    def survey(self, slots: Sequence[Slot]) -> tuple[float, list[Slot]]:
        """Collective, after `finish`. The norm of these gradients, and the slots that have one on any rank."""
        shards = [slot.own_of(slot.grad) for slot in slots if slot in self._reduced]
        report = torch.tensor([0, *(slot in self._contributed for slot in slots)], dtype=torch.float64, device="cpu")
        report = report.to(self._mesh.device, non_blocking=True)
        report[0] = sum_squares(shards, self._mesh.device)
        squares, *contributors = self._mesh.all_reduce(report).tolist()  # a step's one wait for the device
        return math.sqrt(squares), [slot for slot, count in zip(slots, contributors, strict=True) if count]

    def overwrite(self, slot: Slot, whole: torch.Tensor) -> None:
        """After `finish`, on every rank."""
        slot.grad.copy_(slot.kept_of(whole))
        self._reduced.add(slot)
        self._contributed.add(slot)

    def clear(self) -> None:
        """Writes nothing: the next reduction overwrites the shards."""
        self.wait()
        for collection in (self._arrived, self._reduced, self._contributed):
            collection.clear()
        for unit in self._units:
            for slot in unit.trained:
                slot.param.grad = None

    def _arrive(self, slot: Slot, _: Any) -> None:
        self._on_backward()
        if self.deferred:
            return
        arrived = self._arrived.setdefault(slot.unit, set())
        arrived.add(slot)
        if len(arrived) == len(slot.unit.trained):
            self._mesh.lockstep.reduce(slot.unit.number)
        elif len(self._arrived) > _MAX_INCOMPLETE_UNITS:
            self._mesh.lockstep.reduce(next(iter(self._arrived)).number)
