"""Stage 3: lends each module its whole weights for the length of its call."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from shardwise.comm import Mesh
from shardwise.comm.lockstep import Pause
from shardwise.kernels.digest import digest
from shardwise.train.overrides import Override
from shardwise.train.zero.access.mirrors import Mirrors, in_backward, outside_transforms
from shardwise.train.zero.access.sources import Weight
from shardwise.train.zero.access.standing import stand_for
from shardwise.train.zero.all_gather import AllGatherBuffers, UnshardedUnit
from shardwise.train.zero.edits import has_users_hooks, mentions_data
from shardwise.train.zero.params import ShardedParam, Unit, enclosing_names
from shardwise.train.zero.saved import SavedWeights

_Binding = tuple[dict[str, Any], str, Weight]  # a module's `_parameters`, a key in it, and what belongs there


class _Borrower:
    """The hooks of a module that is lent weights. In a copy or a pickle of the model they do nothing."""

    def __init__(
        self, stage3: Stage3 | None = None, owners: Sequence[nn.Module] = (), bindings: Sequence[_Binding] = ()
    ) -> None:
        self._stage3, self.owners, self.bindings = stage3, owners, bindings
        self.edits = any(mentions_data(type(owner)) for owner in owners)  # type: ignore[arg-type]
        self.is_tried = False  # whether a call has shown if it edits its weights by other means

    def __reduce__(self) -> tuple[Any, ...]:
        return _Borrower, ()

    @torch.compiler.disable
    def enter(self, module: nn.Module, _: Any) -> None:
        if self._stage3 is not None:
            self._stage3.enter(self, module)

    @torch.compiler.disable
    def leave(self, module: nn.Module, *_: Any) -> None:
        if self._stage3 is not None:
            self._stage3.leave(module)


class Stage3:
    def __init__(
        self,
        model: nn.Module,
        blocks: Mapping[str, nn.Module],
        weights: Mapping[ShardedParam, Weight],
        cache: AllGatherBuffers,
        mirrors: Mirrors,
        mesh: Mesh,
        on_backward: Callable[[], object],
    ) -> None:
        self._mesh, self._on_backward, self._weights = mesh, on_backward, weights
        self.cache, self._mirrors, mirrors.stage3 = cache, mirrors, self
        self.saved = SavedWeights(cache, self.gather)
        self._shard_reads = self._reads_at_entry = 0
        self._calls: list[tuple[nn.Module, ExitStack, BaseException | None]] = []
        self._attachments: list[Any] = []
        self._hook(model, blocks)

    @property
    def in_pass(self) -> bool:
        return bool(self._calls)

    def remove(self) -> None:
        while self._attachments:
            self._attachments.pop().remove()

    def saving(self) -> AbstractContextManager[None]:
        return self.saved.as_references(self._mesh.device.type)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Takes the weights back after an interrupt too, for which torch calls no hook."""
        depth = len(self._calls)
        try:
            yield
        finally:
            while len(self._calls) > depth:
                self._calls.pop()[1].close()

    def gather(self, unit: Unit) -> UnshardedUnit:
        backward = in_backward()
        if backward:
            self._on_backward()
        self._shard_reads += 1
        with outside_transforms():
            gathered = self.cache.get(unit, backward, backward or self.in_pass)
        self.keep_in_step()
        return gathered

    def keep_in_step(self) -> None:
        """After a read. Another rank may not have had the unit at hand, and no end of a pass will wait for it."""
        if not self._mirrors.in_pass:
            with outside_transforms():
                self._mesh.lockstep.pause(Pause.AFTER_FORWARD)

    def end_pass(self) -> None:
        self.cache.end_pass()
        self._mirrors.keep_edits(self._weights.values())

    def mirror_leaks(self) -> None:
        """Before weights change. A view that a module has kept from a call must follow, like any other."""
        self.end_pass()
        for gathered in self.cache.leaked():
            for sharded, whole in gathered.wholes.items():
                if sharded.layout.cut is None and self._mirrors.of(self._weights[sharded]) is None:
                    self._mirrors.add(self._weights[sharded], whole, exposed=True)

    def enter(self, borrower: _Borrower, module: nn.Module) -> None:
        undo = ExitStack()
        if not self._calls:
            self._reads_at_entry = self._shard_reads
            self._mirrors.keep_edits(self._weights.values())
        self._calls.append((module, undo, sys.exception()))
        undo.enter_context(self.saving())
        lent: dict[Weight, tuple[torch.Tensor, torch.Tensor]] = {}
        with outside_transforms():
            for parameters, key, weight in borrower.bindings:
                if parameters.get(key) is weight.sharded.param:
                    if weight not in lent:
                        whole = self._whole(weight)
                        lent[weight] = whole, stand_for(weight.sharded, whole)
                    parameters[key] = lent[weight][1]
                    undo.callback(parameters.__setitem__, key, weight.sharded.param)
            before = None if borrower.is_tried else [digest(whole) for whole, _ in lent.values()]
        undo.callback(self._keep_edits, borrower, lent, before)

    def leave(self, module: nn.Module) -> None:
        if not self._calls or self._calls[-1][0] is not module:
            return  # an earlier hook raised, and `enter` never ran
        _module, undo, exception_at_entry = self._calls[-1]
        try:
            undo.close()
        finally:
            self._calls.pop()
        if not self._calls and not in_backward() and sys.exception() is exception_at_entry:
            self._pause(Pause.AFTER_FORWARD, self._reads_at_entry)

    def _whole(self, weight: Weight) -> torch.Tensor:
        if self._mirrors.of(weight) is None:
            return self.gather(weight.sharded.unit).wholes[weight.sharded]
        mirror = self._mirrors.open(weight)
        mirror.exposed = True
        return mirror.tensor

    def _keep_edits(
        self, borrower: _Borrower, lent: Mapping[Weight, tuple[torch.Tensor, torch.Tensor]], before: list[int] | None
    ) -> None:
        """After a call: what it did through `.data`, which no version counts."""
        with outside_transforms(), torch.no_grad():
            if before is not None:
                borrower.is_tried = True
                borrower.edits |= before != [digest(whole) for whole, _ in lent.values()]
            may_have_edited = borrower.edits or has_users_hooks(borrower.owners)
            for weight, (whole, given) in lent.items():
                if replaced := given.data_ptr() != whole.data_ptr():
                    weight.sharded.check_like(given, weight.sharded.shape)
                    whole.data.copy_(given)
                if (replaced or may_have_edited) and not self._mirrors.is_pinned(weight):
                    weight.adopt(whole)

    def _pause(self, pause: Pause, reads_before: int) -> None:
        with outside_transforms():
            # One rank may run alone on pinned weights.
            if self._shard_reads > reads_before or not any(map(self._mirrors.is_pinned, self._weights.values())):
                self._mesh.lockstep.pause(pause)
            self.end_pass()

    def _hook(self, model: nn.Module, blocks: Mapping[str, nn.Module]) -> None:
        """A block is lent all the weights in it. Any other module is lent its own, and nothing in a block is hooked.

        A tensor-parallel layer fetches its cuts itself, and TorchScript gets its weights as any other reader does.
        """
        uncut = {id(sharded.param): weight for sharded, weight in self._weights.items() if sharded.layout.cut is None}
        for name, module in model.named_modules():
            inside_block = name and any(outer in blocks for outer in enclosing_names(name))
            if inside_block or next(module.parameters(), None) is None or isinstance(module, torch.jit.ScriptModule):
                continue
            owners = module.modules() if name in blocks else [module]
            owners = [owner for owner in owners if not isinstance(owner, torch.jit.ScriptModule)]
            bindings = [
                (owner._parameters, key, uncut[id(param)])
                for owner in owners
                for key, param in owner._parameters.items()
                if id(param) in uncut
            ]
            borrower = _Borrower(self, owners, bindings)
            self._attachments.append(module.register_forward_pre_hook(borrower.enter, prepend=True))
            self._attachments.append(module.register_forward_hook(borrower.leave, always_call=True))
        if hasattr(model, "generate"):
            self._attachments.append(Override(model, "generate", self._generate_in_step))

    def _generate_in_step(self, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A rank whose text ends early must go on lending its shards to the others."""
        reads_before = self._shard_reads
        with self.running():
            result = generate(*args, **kwargs)
        self._pause(Pause.AFTER_GENERATE, reads_before)
        return result
