"""Takes each whole gradient from `p.grad` as autograd finishes it, and reduces it into the ranks' shards.

Shards accumulate, so reducing a unit early, twice, or with gradients missing costs time and never changes the sum.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from shardwise.comm import Mesh
from shardwise.comm.transport import Reduce, Work
from shardwise.errors import UsageError
from shardwise.kernels import wide_dtype
from shardwise.train.offload.residence import Residence
from shardwise.train.offload.traffic import GradientTraffic
from shardwise.train.replicas import ReplicaSums
from shardwise.train.slots import Slot, Unit

_MAX_INCOMPLETE_UNITS = 2  # beyond this, the oldest is taken to have unused parameters and is not waited for


class Gradients:
    def __init__(
        self, units: Sequence[Unit], mesh: Mesh, residence: Residence, may_round: bool, on_backward: Callable[[], bool]
    ) -> None:
        """`on_backward` is told of each gradient, and answers whether an engine started this backward pass."""
        self._units, self._mesh, self._may_round, self._on_backward = units, mesh, may_round, on_backward
        self.scale = 1.0  # applied to the sum over the ranks
        self.deferred = False  # while true, whole gradients add up on this rank
        self.undivided_share = 1.0  # what counts of a gradient whose loss nobody divided by the accumulation steps
        self._held: dict[Slot, torch.Tensor] = {}
        self._arrived: dict[Unit, set[Slot]] = {}
        self._reduced: set[Slot] = set()  # the slots whose shard holds a sum; the same throughout `mesh.data`
        self._replicas = ReplicaSums(units, mesh)
        self._contributed: set[Slot] = set()  # those for which this rank had a gradient
        self._fresh = self._committed = False  # whether there are gradients from after, and before, the last `step`
        self._drops = 0  # how often the user discarded gradients since the last update
        self._in_flight = Work()
        self._residence, self._traffic = residence, GradientTraffic(residence, mesh, self._reduced)
        self._hooks: dict[Slot, RemovableHandle] = {}

    def track(self, unit: Unit, slots: Sequence[Slot]) -> None:
        specs = [(slot.kept_shape, wide_dtype(slot.dtype)) for slot in slots]
        shards = self._residence.zeros(self._residence.gradients, specs)
        for slot, shard in zip(slots, shards, strict=True):
            slot.grad = shard
            unit.trained.append(slot)
            self._hook(slot)

    @property
    def pending(self) -> bool:
        """Whether this rank holds gradients that no update has used. If not, the shards are free as scratch memory."""
        return bool(self._reduced) or any(map(self._has_gradient, self._hooks))

    def unhook(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def hook_last(self) -> None:
        """Lets hooks that the user has added since see `p.grad` before it is taken."""
        for slot, handle in self._hooks.items():
            last = next(reversed(handle.hooks_dict_ref()))  # type: ignore[arg-type]
            if last != handle.id and slot.param.requires_grad:  # torch hooks no frozen tensor
                handle.remove()
                self._hook(slot)

    def serve(self, unit: Unit) -> None:
        """This rank's part in a reduction that some rank asked for."""
        self._in_flight.wait()
        self._arrived.pop(unit, None)
        self._in_flight = self._traffic.reduce(unit, functools.partial(self._reduce_into, unit))

    def _reduce_into(self, unit: Unit, shards: Sequence[torch.Tensor]) -> Work:
        items = []
        for slot, kept in zip(unit.trained, shards, strict=True):
            self._take(slot)
            whole = self._held.pop(slot, None)
            if whole is not None:
                self._contributed.add(slot)
            shard, accumulate = slot.own_of(kept), self._replicas.reopen(slot) and slot in self._reduced
            items.append(Reduce(whole, shard, slot.chunk, slot.numel, slot.dtype, accumulate, self._may_round))
        self._reduced.update(unit.trained)
        return self._mesh.data.reduce_scatter(items, self.scale)

    def flush(self) -> None:
        """Asks for the reduction of whatever this rank still holds."""
        for unit in reversed(self._units):
            if any(map(self._has_gradient, unit.trained)):
                self._mesh.lockstep.reduce(unit.number)

    def wait(self) -> None:
        self._in_flight.wait()
        self._traffic.end_pass()

    def finish(self, label: str) -> None:
        """Collective. Afterwards the shards hold every gradient that any rank has computed."""
        self.flush()
        self._mesh.sync(label)
        self.wait()
        self._residence.check()
        self._reduced.update(self._replicas.add_up(self._reduced))

    def survey(self, slots: Sequence[Slot]) -> tuple[float, list[Slot]]:
        """Collective, after `finish`. The norm of these gradients, and the slots that have one on any rank."""
        counts = [0, self._drops, self._drops**2, *(slot in self._contributed for slot in slots)]
        report = torch.tensor(counts, dtype=torch.float64, device="cpu").to(self._mesh.device, non_blocking=True)
        report[0] = self._traffic.sum_squares([slot for slot in slots if slot in self._reduced])
        # A step's one wait for the device.
        squares, drops, squared_drops, *contributors = self._mesh.all_reduce(report).tolist()
        if drops**2 != self._mesh.world_size * squared_drops:  # which holds only if all counts are equal
            self.clear()
            raise UsageError(
                "Only some ranks called zero_grad after a backward pass, but each holds a part of everyone's "
                "gradients. This step's gradients were dropped. Call it on all ranks, or multiply a bad loss by zero."
            )
        return math.sqrt(squares), [slot for slot, count in zip(slots, contributors, strict=True) if count]

    def overwrite(self, slot: Slot, whole: torch.Tensor) -> None:
        """After `finish`, on every rank."""
        slot.grad.copy_(slot.kept_of(whole))
        self._reduced.add(slot)
        self._replicas.summed.add(slot)
        self._contributed.add(slot)

    def commit(self) -> None:
        """A `step` has counted the micro-batches so far."""
        self._committed, self._fresh = self._committed or self._fresh, False

    def drop(self) -> None:
        """At the user's wish, and on every rank."""
        drops = self._drops + self.pending
        self.clear()
        self._drops = drops

    def drop_uncommitted(self) -> None:
        """The model's or optimizer's `zero_grad`: many loops call it for each micro-batch, and mean to accumulate."""
        if self._fresh and self._committed:
            raise UsageError(
                "zero_grad cannot separate the last backward pass from the micro-batches accumulated before it. Call "
                "engine.zero_grad() to drop them all, or freeze this model during passes that are not meant for it."
            )
        if not self._committed:
            self.drop()

    def clear(self) -> None:
        """Writes nothing: the next reduction overwrites the shards."""
        self.wait()
        for collection in (self._held, self._arrived, self._reduced, self._contributed, self._replicas.summed):
            collection.clear()
        self._fresh, self._committed, self._drops = False, False, 0
        for unit in self._units:
            for slot in unit.slots:
                slot.param.grad = None

    def _hook(self, slot: Slot) -> None:
        # The garbage collector cannot see through a tensor's hooks, so strong references would keep the engine alive.
        hook = functools.partial(_notify, weakref.ref(self), weakref.ref(slot))
        self._hooks[slot] = slot.param.register_post_accumulate_grad_hook(hook)

    def _has_gradient(self, slot: Slot) -> bool:
        return slot in self._held or slot.param.grad is not None

    def _take(self, slot: Slot, share: float = 1.0) -> None:
        whole, slot.param.grad = slot.param.grad, None
        if whole is None:
            return
        whole = whole.detach().to_dense().to(slot.dtype).resolve_conj().contiguous()
        if slot in self._held:
            self._held[slot].add_(whole, alpha=share)
        else:
            self._held[slot] = whole if share == 1 else whole.mul_(share)

    def arrive(self, slot: Slot) -> None:
        self._fresh = True
        self._take(slot, 1.0 if self._on_backward() else self.undivided_share)
        if self.deferred:
            return
        arrived = self._arrived.setdefault(slot.unit, set())
        arrived.add(slot)
        if len(arrived) == len(slot.unit.trained):
            self._mesh.lockstep.reduce(slot.unit.number)
        elif len(self._arrived) > _MAX_INCOMPLETE_UNITS:
            self._mesh.lockstep.reduce(next(iter(self._arrived)).number)


def _notify(owner: weakref.ref[Gradients], subject: weakref.ref[Slot], _: Any) -> None:
    gradients, slot = owner(), subject()
    if gradients is not None and slot is not None:
        gradients.arrive(slot)
