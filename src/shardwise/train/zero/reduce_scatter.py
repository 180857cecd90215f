"""Takes each whole gradient from `p.grad` as autograd finishes it, and reduces it into the ranks' shards.

Shards accumulate, so reducing a unit early, twice, or with gradients missing costs time and never changes the sum.
"""

import functools
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from shardwise.comm import Mesh
from shardwise.comm.mesh import ParamGroups
from shardwise.comm.transports.base import Reduce, Work
from shardwise.config import Config
from shardwise.errors import UsageError
from shardwise.layout import SEQUENCE
from shardwise.torch_internals import plain_subclasses
from shardwise.train.offload.offloader import Offloader
from shardwise.train.offload.prefetch import GradSwapper
from shardwise.train.zero.params import ShardedParam, Unit, by_group
from shardwise.train.zero.replicas import ReplicaSums
from shardwise.train.zero.specs import gradient_specs

_MAX_INCOMPLETE_UNITS = 2  # beyond this, the oldest is taken to have unused parameters and is not waited for


class GradReducer:
    def __init__(
        self, units: Sequence[Unit], mesh: Mesh, offloader: Offloader, config: Config, on_backward: Callable[[], float]
    ) -> None:
        """`on_backward` is told of each gradient, and answers what share of it counts."""
        self._units, self._mesh, self._on_backward = units, mesh, on_backward
        self._may_round, self._times_the_mean = not config.communicate_in_fp32, 1
        if config.sum_gradients:
            self._times_the_mean *= mesh.data_size
        if config.batches_are_cut:  # each rank's loss is then a term of its group's
            self._times_the_mean *= mesh.size(SEQUENCE)
        self.loss_scale = 1.0  # what the gradients are still multiplied by
        self.on_clear: Callable[[], None] = lambda: None
        self.deferred = False  # while true, whole gradients add up on this rank
        self.undivided_share = 1.0  # what counts of a gradient whose loss nobody divided by the accumulation steps
        self._held: dict[ShardedParam, torch.Tensor] = {}
        self._arrived: dict[Unit, set[ShardedParam]] = {}
        self._reduced: set[ShardedParam] = set()  # those whose shard holds a sum; the same on the ranks that shard them
        self._replicas = ReplicaSums(units, mesh)
        self._contributed: set[ShardedParam] = set()  # those for which this rank had a gradient
        self.fresh = self._committed = False  # whether there are gradients from after, and before, the last `step`
        self._drops = 0  # how often the user discarded gradients since the last update
        self._in_flight = Work()
        self._offloader, self._swapper = offloader, GradSwapper(offloader, mesh, self._reduced)
        self._hooks: dict[ShardedParam, list[RemovableHandle]] = {}

    def track(self, unit: Unit, params: Sequence[ShardedParam]) -> None:
        shards = self._offloader.zeros(self._offloader.gradients, gradient_specs(params))
        for sharded, shard in zip(params, shards, strict=True):
            sharded.grad = shard
            unit.trained.append(sharded)
            self._hook(sharded)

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

    def scale(self, groups: ParamGroups) -> float:
        """What the sum over the ranks is multiplied by."""
        return self._times_the_mean / groups.summed_over

    def has_own(self, sharded: ShardedParam) -> bool:
        return sharded in self._held or sharded in self._contributed

    def is_summed(self, sharded: ShardedParam) -> bool:
        """Whether this rank knows of no gradient that the parameter's shards lack."""
        in_all_groups = sharded.groups.replicas.size == 1 or sharded in self._replicas.summed
        return sharded.trained and sharded not in self._held and in_all_groups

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
        self._in_flight = self._swapper.reduce(unit, functools.partial(self._reduce_into, unit))

    def _reduce_into(self, unit: Unit, shards: Sequence[torch.Tensor]) -> Work:
        items = []
        for sharded, kept in zip(unit.trained, shards, strict=True):
            whole = self._held.pop(sharded, None)
            if whole is not None:
                self._contributed.add(sharded)
            shard, accumulate = sharded.own_of(kept), self._replicas.reopen(sharded) and sharded in self._reduced
            chunk = sharded.rows.chunk
            items.append(Reduce(whole, shard, chunk, sharded.numel, sharded.dtype, accumulate, self._may_round))
        self._reduced.update(unit.trained)
        return by_group(
            unit.trained, items, lambda groups, items: groups.shards.reduce_scatter(items, self.scale(groups))
        )

    def flush(self, units: Sequence[Unit] | None = None) -> None:
        """Asks for the reduction of whatever this rank still holds, of these units or of all."""
        for unit in reversed(units or self._units):
            if not self._held.keys().isdisjoint(unit.trained):
                self._mesh.lockstep.reduce(unit.number)

    def wait(self) -> None:
        self._in_flight.wait()
        self._swapper.end_pass()

    def finish(self, label: str, units: Sequence[Unit] | None = None) -> None:
        """Collective. Afterwards their shards hold every gradient that any rank has computed."""
        self.flush(units)
        self._mesh.barrier(label)
        self.wait()
        self._offloader.check()
        self._reduced.update(self._replicas.add_up(self._reduced))

    def survey(self, params: Sequence[ShardedParam]) -> tuple[float, list[ShardedParam]]:
        """Collective, after `finish`. The norm of these gradients, and the parameters that have one on any rank."""
        counts = [0, self._drops, self._drops**2, *(sharded in self._contributed for sharded in params)]
        report = torch.tensor(counts, dtype=torch.float64, device="cpu").to(self._mesh.device, non_blocking=True)
        report[0] = self._swapper.sum_squares([sharded for sharded in params if sharded in self._reduced])
        # A step's one wait for the device.
        squares, drops, squared_drops, *contributors = self._mesh.all_reduce(report).tolist()
        if drops**2 != self._mesh.world_size * squared_drops:  # which holds only if all counts are equal
            self.clear()
            raise UsageError(
                "Only some ranks called zero_grad after a backward pass, but each holds a part of everyone's "
                "gradients. This step's gradients were dropped. Call it on all ranks, or multiply a bad loss by zero."
            )
        return math.sqrt(squares), [sharded for sharded, count in zip(params, contributors, strict=True) if count]

    def norm(self, sharded: ShardedParam) -> torch.Tensor:
        """Collective, once the parameter `is_summed` on all ranks."""
        self.wait()
        squares = torch.as_tensor(self._swapper.sum_squares([sharded]), dtype=torch.float64, device=self._mesh.device)
        return self._mesh.all_reduce(squares).sqrt()

    def overwrite(self, sharded: ShardedParam, whole: torch.Tensor) -> None:
        """After `finish`, on every rank."""
        sharded.grad.copy_(sharded.kept_of(whole))
        self._reduced.add(sharded)
        self._replicas.summed.add(sharded)
        self._contributed.add(sharded)

    def commit(self) -> None:
        """A `step` has counted the micro-batches so far."""
        self._committed, self.fresh = self._committed or self.fresh, False

    def drop(self) -> None:
        """When the user asks, and on every rank."""
        drops = self._drops + self.pending
        self.clear()
        self._drops = drops

    def discard(self, sharded: ShardedParam) -> None:
        """The same for one weight."""
        self.wait()
        self._held.pop(sharded, None)
        for collection in (self._reduced, self._contributed, self._replicas.summed):
            collection.discard(sharded)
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
        with plain_subclasses():
            for unit in self._units:
                for sharded in unit.params:
                    for leaf in sharded.leaves:  # a pass that raised may have left one
                        leaf.grad = None

    def _hook(self, sharded: ShardedParam) -> None:
        frozen = not sharded.param.requires_grad
        sharded.param.requires_grad_(True)  # torch hooks no frozen tensor
        self._hooks[sharded] = [
            leaf.register_post_accumulate_grad_hook(Notifier(self, GradReducer.arrive, sharded, leaf))
            for leaf in sharded.leaves
        ]
        sharded.param.requires_grad_(not frozen)

    def take(self, sharded: ShardedParam, share: float = 1.0, leaf: torch.Tensor | None = None) -> None:
        """Moves what lies in `p.grad`, or in the `grad` of another of its leaves, to what this rank holds."""
        leaf = sharded.param if leaf is None else leaf
        with plain_subclasses():
            whole, leaf.grad = leaf.grad, None
        if whole is None:
            return
        whole = whole.detach().to_dense()
        if leaf is not sharded.leaf:  # of an expert it is the mean over the group, and a cut's is the sum
            whole, share = sharded.whole_of(whole), share * (sharded.group.size if sharded.is_expert else 1)
        whole = whole.to(sharded.dtype).resolve_conj().contiguous()
        if sharded in self._held:
            self._held[sharded].add_(whole, alpha=share)
        else:
            self._held[sharded] = whole if share == 1 else whole.mul_(share)

    def arrive(self, sharded: ShardedParam, leaf: torch.Tensor) -> None:
        self.fresh = True
        self.take(sharded, self._on_backward(), leaf)
        if self.deferred or leaf is not sharded.leaf:
            return
        arrived = self._arrived.setdefault(sharded.unit, set())
        arrived.add(sharded)
        if len(arrived) == len(sharded.unit.trained):
            self._mesh.lockstep.reduce(sharded.unit.number, in_pass=True)
        elif len(self._arrived) > _MAX_INCOMPLETE_UNITS:
            self._mesh.lockstep.reduce(next(iter(self._arrived)).number, in_pass=True)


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
