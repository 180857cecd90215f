"""One ZeRO mechanism. The stage says only which of optimizer state, gradients and parameters stay sharded."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from shardwise.comm import Mesh
from shardwise.comm.buffers import Staging, carve
from shardwise.comm.lockstep import EndOf
from shardwise.comm.transports.base import Gather, Work
from shardwise.config import Config
from shardwise.layout import SHARDING
from shardwise.torch_internals import after_backward, backward_id
from shardwise.train.offload.offloader import Offloader
from shardwise.train.offload.prefetch import all_gather
from shardwise.train.zero.access.gradients import ShownGradients
from shardwise.train.zero.access.mirrors import Mirrors
from shardwise.train.zero.access.parameters import shard_parameters
from shardwise.train.zero.access.sources import WeightSource
from shardwise.train.zero.access.state import ShownState
from shardwise.train.zero.all_gather import AllGatherBuffers
from shardwise.train.zero.loss_check import LossCheck
from shardwise.train.zero.params import ShardedParam, Unit
from shardwise.train.zero.placement import add_masters
from shardwise.train.zero.reduce_scatter import GradReducer
from shardwise.train.zero.stage3 import Stage3
from shardwise.train.zero.vocabulary import hook_tables

_owners: weakref.WeakValueDictionary[int, Zero] = weakref.WeakValueDictionary()


def owner_of(param: torch.Tensor) -> Zero | None:
    return _owners.get(id(param))


def _acquire_whole(staging: Staging, sharded: ShardedParam) -> torch.Tensor:
    return carve(staging.acquire(sharded.numel * sharded.dtype.itemsize), [(sharded.shape, sharded.dtype)])[0]


class Zero:
    """A placed model on this rank. Constructing it is collective."""

    _engine_backwards = 0  # under way, of any engine: one loss may reach several

    def __init__(
        self,
        model: nn.Module,
        blocks: Mapping[str, nn.Module],
        units: Sequence[Unit],
        mesh: Mesh,
        config: Config,
        offloader: Offloader,
        optimizer: torch.optim.Optimizer | None,
    ) -> None:
        self.units, self.mesh, self.stage, self.offloader = units, mesh, config.stage, offloader
        self.params = {id(sharded.param): sharded for unit in units for sharded in unit.params}
        self.optimizer = optimizer
        self.released = False
        self.attachments: list[Any] = []  # what the engine has put on the model and optimizer; each has `remove`
        self.followers: dict[ShardedParam, ShardedParam] = {}  # a rounded weight that changes whenever its key does
        # Collective. Writes the `working` of parameters that have a `rounding`, from their `precise`.
        self.round_weights: Callable[[Sequence[ShardedParam]], None] | None = None
        self.before_change: list[Callable[[], None]] = []  # called before the engine writes weights
        self.mirrors = Mirrors(mesh)
        self.shown = ShownGradients(list(self.params.values()), mesh, self.mirrors, self._share_of_pass)
        neighbours = max((each.mesh.shape.span(*SHARDING) for each in self.params.values()), default=1)
        neighbours = max(neighbours, mesh.partners.size)
        first = mesh.lockstep.register(self._serve_gather, self._serve_reduce, len(units), neighbours)
        for number, unit in enumerate(units, first):
            unit.number = number
        self._in_engine_backward = False
        self._watched_backwards: set[int] = set()
        self._unchecked = False  # whether the plain backward pass under way has yet to show its graph
        self.check_loss = LossCheck(mesh, bool(config.batches_are_cut))
        self.gradients = GradReducer(units, mesh, offloader, config, self._note_gradient)
        cache = AllGatherBuffers(units, mesh, offloader) if self.stage == 3 else None
        parted = [sharded for sharded in self.params.values() if cache is not None or sharded.layout.cut is not None]
        self.weights = {each: WeightSource(each, mesh, offloader, cache) for each in parted}  # these have stand-ins
        shard_parameters(model, self.weights, self.mirrors)
        self.stage3 = None
        if cache is not None:
            self.stage3 = Stage3(model, blocks, self.weights, cache, self.mirrors, mesh, self._watch_backward)
        self._wholes = {} if self.stage3 else {sharded: sharded.leaf.data for sharded in self.params.values()}
        self._state = None if optimizer is None else ShownState(optimizer, self.params, mesh, offloader, self.mirrors)
        if self._state is not None:
            self.shown.start(self.gradients, offloader, self.start_training)
            self.attachments += [self.shown, self._state]
        self.publish(list(self.params.values()))
        for unit in units:
            self.gradients.track(unit, [sharded for sharded in unit.params if sharded.trained])
        if mesh.device.type == "cpu":
            spare = self.stage3.cache.spare if self.stage3 else functools.partial(_acquire_whole, Staging(mesh.device))
            self.attachments += hook_tables(model, blocks, units, spare)
        _owners.update(dict.fromkeys(self.params, self))

    def _serve_gather(self, unit: int) -> None:
        assert self.stage3 is not None
        self.stage3.cache.serve(self.units[unit])

    def _serve_reduce(self, unit: int) -> None:
        served = self.units[unit]
        self.gradients.serve(served)
        self.shown.outdate(served.trained)

    def release(self) -> None:
        self.released = True
        self.gradients.unhook()
        while self.attachments:
            self.attachments.pop().remove()

    def state_as_shards(self) -> AbstractContextManager[None]:
        """In this block `optimizer.state` holds this rank's shards."""
        return nullcontext() if self._state is None else self._state.as_shards()

    def start_training(self, params: Sequence[ShardedParam]) -> None:
        """Collective. Gives weights that were frozen until now a master copy and a gradient shard."""
        if params:  # a rank that is still reducing must not find a unit grown
            self.gradients.finish(f"unfreezing {params[0].name} and {len(params) - 1} more")
        for sharded in params:
            add_masters([sharded], self.offloader)
            self.gradients.track(sharded.unit, [sharded])

    def backward(self, loss: torch.Tensor, retain_graph: bool) -> None:
        self._keep_edits_of_cuts()
        self.shown.hide(1.0)
        self._in_engine_backward = True
        Zero._engine_backwards += 1
        try:
            loss.backward(retain_graph=retain_graph)
            self._end_backward()
        finally:
            Zero._engine_backwards -= 1
            self._in_engine_backward = False

    def keep_edits(
        self, params: Iterable[ShardedParam] | None = None, updating: bool = False, pinned: bool = True
    ) -> None:
        """Brings what the user has done to these whole weights, or to all, into the shards and master copies."""
        params = list(self.params.values() if params is None else params)
        self.mirrors.keep_edits(self.sources_of(params), pinned)
        if self.stage3 is not None:
            self.stage3.cache.keep_edits()
            return
        for sharded in params:
            if sharded.leaf.data_ptr() != self._wholes[sharded].data_ptr() or not sharded.leaf.is_contiguous():
                self._follow_new_storage(sharded)
            if not (updating and self.offloader.adopts_in_update(sharded)):
                sharded.keep_edits(sharded.working)  # edits through `.data` leave no other trace

    def _keep_edits_of_cuts(self) -> None:
        """A backward pass reads a cut, and not the whole copy that a script may have written through numpy."""
        self.mirrors.keep_edits(source for each, source in self.weights.items() if each.layout.cut is not None)

    def sources_of(self, params: Iterable[ShardedParam]) -> Iterator[WeightSource]:
        return (self.weights[sharded] for sharded in params if sharded in self.weights)

    def _follow_new_storage(self, sharded: ShardedParam) -> None:
        """After `p.data = other`. The old storage is left alone: it may be the user's backup."""
        sharded.check_like(sharded.param, sharded.shape)
        sharded.param.data = self._wholes[sharded] = sharded.param.data.contiguous()
        sharded.working = sharded.kept_of(self._wholes[sharded])
        if sharded.trained and not sharded.needs_separate_master:
            sharded.master = sharded.working

    @contextmanager
    def changing(self, params: Sequence[ShardedParam], updating: bool = False) -> Iterator[None]:
        """Collective. In this block each rank writes the `master` and `working` of these parameters.

        `updating` says that the `Updater` does so.
        """
        if following := {self.followers[sharded] for sharded in params if sharded in self.followers}:
            following.update(params)
            params = [sharded for sharded in self.params.values() if sharded in following]
        for unit in self.units:
            unit.await_snapshot()
        for prepare in self.before_change:
            prepare()
        if self.stage3 is not None:
            self.stage3.mirror_leaks()
        self.keep_edits(params, updating)
        if self.stage3 is not None:
            self.stage3.cache.expire(params)
            self.stage3.saved.updates += 1
        with torch.no_grad():
            yield
            if self.round_weights is not None:
                self.round_weights([sharded for sharded in params if sharded.rounding is not None])
        self.publish(params)

    def publish(self, params: Sequence[ShardedParam]) -> None:
        """Collective. Lets the model see the ranks' new `working` rows."""
        torch.clear_autocast_cache()
        if self.stage3 is None:
            if self.stage > 0:
                self.all_gather(params, lambda sharded: sharded.gather_into(self._wholes[sharded], sharded.working))
            # The engine writes behind autograd's back, which must still refuse a graph from before the write.
            torch.autograd.graph.increment_version([sharded.leaf for sharded in params])
        if self.weights:
            for mirror in self.mirrors.outdate(self.sources_of(params)):
                self.mirrors.refresh(mirror)
            self.mesh.barrier("changing weights")  # the ranks that hold no view of them help those that do

    def all_gather(self, params: Sequence[ShardedParam], item_for: Callable[[ShardedParam], Gather]) -> None:
        """Collective. One gather a unit, the next one starting before the last is waited for."""
        if not params:
            return
        self.mesh.barrier(f"gathering {params[0].name} and {len(params) - 1} more")
        with self.mesh.lockstep.committed():
            previous = Work()
            for _, members in itertools.groupby(params, lambda sharded: sharded.unit):
                work = all_gather(self.offloader, list(members), item_for)
                previous.wait()
                previous = work
            previous.wait()

    def _share_of_pass(self) -> float:
        """What counts of a gradient of the backward pass under way."""
        return 1.0 if Zero._engine_backwards else self.gradients.undivided_share

    def _note_gradient(self) -> float:
        self._watch_backward()
        unchecked, self._unchecked = self._unchecked, False
        if unchecked and not Zero._engine_backwards:
            self.check_loss.check_running_pass()
        return self._share_of_pass()

    def _watch_backward(self) -> None:
        """A plain `loss.backward()` has to end as the engine's does."""
        task = backward_id()
        if not self._in_engine_backward and task not in self._watched_backwards:
            self._watched_backwards.add(task)
            self._unchecked = True
            self._keep_edits_of_cuts()
            self.gradients.hook_last()
            self.shown.make_way()
            after_backward(self._end_backward)

    def _end_backward(self) -> None:
        self._watched_backwards.discard(backward_id())
        if not self.gradients.deferred:
            self.gradients.flush()
        self.shown.collect()
        self.mesh.lockstep.end_of(EndOf.BACKWARD)
        self.gradients.wait()
        if self.stage3 is not None:
            self.stage3.end_pass()
        self.shown.show()
