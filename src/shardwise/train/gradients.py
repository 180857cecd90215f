"""Takes each whole gradient from `p.grad` as autograd finishes it, and reduces it into the ranks' shards.

Shards accumulate, so reducing a unit early, twice, or with gradients missing costs time and never changes the sum.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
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
        self, units: Sequence[Unit], mesh: Mesh, residence: Residence, may_round: bool, on_backward: Callable[[], float]
    ) -> None:
        """`on_backward` is told of each gradient, and answers what share of it counts."""
        self._units, self._mesh, self._may_round, self._on_backward = units, mesh, may_round, on_backward
        self.scale = 1.0  # applied to the sum over the ranks
        self.loss_scale = 1.0  # what the gradients are still multiplied by
        self.on_clear: Callable[[], None] = lambda: None
        self.deferred = False  # while true, whole gradients add up on this rank
        self.undivided_share = 1.0  # what counts of a gradient whose loss nobody divided by the accumulation steps
        self._held: dict[Slot, torch.Tensor] = {}
        self._arrived: dict[Unit, set[Slot]] = {}
        self._reduced: set[Slot] = set()  # the slots whose shard holds a sum; the same throughout `mesh.data`
        self._replicas = ReplicaSums(units, mesh)
        self._contributed: set[Slot] = set()  # those for which this rank had a gradient
        self.fresh = self._committed = False  # whether there are gradients from after, and before, the last `step`
        self._drops = 0  # how often the user discarded gradients since the last update
        self._in_flight = Work()
        self._residence, self._traffic = residence, GradientTraffic(residence, mesh, self._reduced)
        self._hooks: dict[Slot, list[RemovableHandle]] = {}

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
        return bool(self._reduced or self._held)

    @property
    def is_between_micro_batches(self) -> bool:
        """Many loops clear the gradients before each micro-batch, and mean to accumulate all the same."""
        return self._committed and not self.fresh

    @property
    def has_had_a_pass(self) -> bool:
        """Whether a backward pass has run since the last update, even if its gradients were dropped."""
        return self.fresh or self._committed or self._drops > 0

    def has_own(self, slot: Slot) -> bool:
        return slot in self._held or slot in self._contributed

    def is_summed(self, slot: Slot) -> bool:
        """Whether this rank knows of no gradient that the slot's shards lack."""
        in_all_groups = self._mesh.replicas.size == 1 or slot in self._replicas.summed
        return slot.trained and slot not in self._held and in_all_groups

    def unhook(self) -> None:
        while self._hooks:
            for handle in self._hooks.popitem()[1]:
                handle.remove()

    def hook_last(self) -> None:
        """Lets hooks that the user has added since see `p.grad` before it is taken."""
        for handle, *_ in self._hooks.values():
            hooks: Any = handle.hooks_dict_ref()
            if next(reversed(hooks)) != handle.id:
                hooks[handle.id] = hooks.pop(handle.id)  # torch does not see `move_to_end`

    def serve(self, unit: Unit) -> None:
        """This rank's part in a reduction that some rank asked for."""
        self._in_flight.wait()
        self._arrived.pop(unit, None)
        self._in_flight = self._traffic.reduce(unit, functools.partial(self._reduce_into, unit))

    def _reduce_into(self, unit: Unit, shards: Sequence[torch.Tensor]) -> Work:
        items = []
        for slot, kept in zip(unit.trained, shards, strict=True):
            whole = self._held.pop(slot, None)
            if whole is not None:
                self._contributed.add(slot)
            shard, accumulate = slot.own_of(kept), self._replicas.reopen(slot) and slot in self._reduced
            items.append(Reduce(whole, shard, slot.chunk, slot.numel, slot.dtype, accumulate, self._may_round))
        self._reduced.update(unit.trained)
        return self._mesh.data.reduce_scatter(items, self.scale)

    def flush(self, units: Sequence[Unit] | None = None) -> None:
        """Asks for the reduction of whatever this rank still holds, of these units or of all."""
        for unit in reversed(units or self._units):
            if not self._held.keys().isdisjoint(unit.trained):
                self._mesh.lockstep.reduce(unit.number)

    def wait(self) -> None:
        self._in_flight.wait()
        self._traffic.end_pass()

    def finish(self, label: str, units: Sequence[Unit] | None = None) -> None:
        """Collective. Afterwards their shards hold every gradient that any rank has computed."""
        self.flush(units)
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

    def norm(self, slot: Slot) -> torch.Tensor:
        """Collective, once the slot `is_summed` on all ranks."""
        self.wait()
        squares = torch.as_tensor(self._traffic.sum_squares([slot]), dtype=torch.float64, device=self._mesh.device)
        return self._mesh.all_reduce(squares).sqrt()

    def overwrite(self, slot: Slot, whole: torch.Tensor) -> None:
        """After `finish`, on every rank."""
        slot.grad.copy_(slot.kept_of(whole))
        self._reduced.add(slot)
        self._replicas.summed.add(slot)
        self._contributed.add(slot)

    def commit(self) -> None:
        """A `step` has counted the micro-batches so far."""
        self._committed, self.fresh = self._committed or self.fresh, False

    def drop(self) -> None:
        """At the user's wish, and on every rank."""
        drops = self._drops + self.pending
        self.clear()
        self._drops = drops

    def discard(self, slot: Slot) -> None:
        """The same for one weight."""
        self.wait()
        self._held.pop(slot, None)
        for collection in (self._reduced, self._contributed, self._replicas.summed):
            collection.discard(slot)
        self._drops += 1

    def check_separable(self) -> None:
        """Before the model's or the optimizer's `zero_grad`, which is for the passes since the last `step`."""
        if self.fresh and self._committed:
            raise UsageError(
                "zero_grad cannot separate the last backward pass from the micro-batches accumulated before it. Call "
                "engine.zero_grad() to drop them all, or freeze this model during passes that are not meant for it."
            )

    def clear(self) -> None:
        """Writes nothing: the next reduction overwrites the shards."""
        self.wait()
        for collection in (self._held, self._arrived, self._reduced, self._contributed, self._replicas.summed):
            collection.clear()
        self.fresh, self._committed, self._drops = False, False, 0
        self.on_clear()
        with torch._C.DisableTorchFunctionSubclass():
            for unit in self._units:
                for slot in unit.slots:
                    for leaf in slot.leaves:  # a pass that raised may have left one
                        leaf.grad = None

    def _hook(self, slot: Slot) -> None:
        frozen = not slot.param.requires_grad
        slot.param.requires_grad_(True)  # torch hooks no frozen tensor
        self._hooks[slot] = [
            leaf.register_post_accumulate_grad_hook(Notifier(self, Gradients.arrive, slot, leaf))
            for leaf in slot.leaves
        ]
        slot.param.requires_grad_(not frozen)

    def take(self, slot: Slot, share: float = 1.0, leaf: torch.Tensor | None = None) -> None:
        """Moves what lies in `p.grad`, or in the `grad` of another of its leaves, to what this rank holds."""
        leaf = slot.param if leaf is None else leaf
        with torch._C.DisableTorchFunctionSubclass():
            whole, leaf.grad = leaf.grad, None
        if whole is None:
            return
        whole = whole.detach().to_dense()
        whole = (whole if leaf is slot.leaf else slot.whole_of(whole)).to(slot.dtype).resolve_conj().contiguous()
        if slot in self._held:
            self._held[slot].add_(whole, alpha=share)
        else:
            self._held[slot] = whole if share == 1 else whole.mul_(share)

    def arrive(self, slot: Slot, leaf: torch.Tensor) -> None:
        self.fresh = True
        self.take(slot, self._on_backward(), leaf)
        if self.deferred or leaf is not slot.leaf:
            return
        arrived = self._arrived.setdefault(slot.unit, set())
        arrived.add(slot)
        if len(arrived) == len(slot.unit.trained):
            self._mesh.lockstep.reduce(slot.unit.number)
        elif len(self._arrived) > _MAX_INCOMPLETE_UNITS:
            self._mesh.lockstep.reduce(next(iter(self._arrived)).number)


class Notifier:
    """A tensor's hook that calls a method. The garbage collector cannot see through hooks, so it holds all weakly."""

    __torch_unserializable__ = True

    def __init__(self, owner: Any, method: Callable[..., None], *arguments: Any) -> None:
        self._method, self._references = method, [weakref.ref(each) for each in (owner, *arguments)]

    def __call__(self, _: Any) -> None:
        arguments = [reference() for reference in self._references]
        if all(argument is not None for argument in arguments):
            self._method(*arguments)


def has_users(hooks: Mapping[int, Any] | None) -> bool:
    """Whether any of a tensor's hooks is not ours."""
    return not all(isinstance(hook, Notifier) for hook in (hooks or {}).values())
