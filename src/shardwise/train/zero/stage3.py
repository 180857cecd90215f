"""Stage 3: unshards a module's weights before its call, and reshards them after it."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from shardwise.comm import Mesh
from shardwise.comm.lockstep import EndOf
from shardwise.kernels.digest import digest
from shardwise.nn.hooks import has_forward_hooks
from shardwise.parallel.overrides import Override
from shardwise.torch_internals import in_backward, outside_transforms, parameters_of
from shardwise.train.offload.swap import Stored
from shardwise.train.zero.access.mirrors import Mirrors
from shardwise.train.zero.access.sources import WeightSource
from shardwise.train.zero.access.standing import stand_for
from shardwise.train.zero.all_gather import AllGatherBuffers, UnshardedUnit
from shardwise.train.zero.edits import mentions_data
from shardwise.train.zero.params import ShardedParam, Unit, enclosing_names
from shardwise.train.zero.saved import SavedWeights

_CHECKPOINT = "_gradient_checkpointing_func"  # of a block of transformers
_Binding = tuple[dict[str, Any], str, WeightSource]  # a module's `_parameters`, a key in it, and what belongs there


class _UnshardHooks:
    """The hooks of one module. In a copy or a pickle of the model they do nothing."""

    def __init__(
        self, stage3: Stage3 | None = None, owners: Sequence[nn.Module] = (), bindings: Sequence[_Binding] = ()
    ) -> None:
        self._stage3, self.owners, self.bindings = stage3, owners, bindings
        self.edits = any(mentions_data(type(owner)) for owner in owners)  # type: ignore[arg-type]
        self.is_tried = False  # whether a call has shown if it edits its weights by other means

    def __reduce__(self) -> tuple[Any, ...]:
        return _UnshardHooks, ()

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
        weights: Mapping[ShardedParam, WeightSource],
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
        self._hooks: dict[nn.Module, _UnshardHooks] = {}
        self._units = {sharded.unit.name: sharded.unit for sharded in weights}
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

    @contextmanager
    def unsharded(self, block: nn.Module) -> Iterator[None]:
        """As in the block's call, for a `forward` that runs again without its hooks."""
        try:
            self.enter(self._hooks[block], block)
            yield
        finally:
            self.leave(block)

    def gather(self, unit: Unit) -> UnshardedUnit:
        backward = self._note_read()
        with outside_transforms():
            gathered = self.cache.get(unit, backward, backward or self.in_pass)
        self.keep_in_step()
        return gathered

    def cut_of(self, sharded: ShardedParam) -> torch.Tensor:
        working = sharded.working
        if sharded.is_resident and not isinstance(working, Stored) and working.device == self._mesh.device:
            return working.detach().view(sharded.shape)
        return self.gather(sharded.unit).wholes[sharded]

    def unshard(self, block: str) -> Callable[[], Sequence[int]]:
        """For the ranks' agreement on entering a block, which gathers what this lists as missing."""
        if (unit := self._units.get(block)) is None:
            return tuple
        backward = self._note_read()
        for sharded in unit.params:  # only some ranks may have a mirror
            if (mirror := self._mirrors.of(self._weights[sharded])) is not None:
                self._mirrors.refresh(mirror)
        return self.cache.claim(unit, backward)

    def keep_in_step(self) -> None:
        """After a read. Another rank may not have had the unit at hand, and no end of a pass will wait for it."""
        if not self._mirrors.in_pass:
            with outside_transforms():
                self._mesh.lockstep.end_of(EndOf.FORWARD)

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

    def enter(self, hooks: _UnshardHooks, module: nn.Module) -> None:
        undo = ExitStack()
        if not self._calls:
            self._reads_at_entry = self._shard_reads
            self._mirrors.keep_edits(self._weights.values())
        self._calls.append((module, undo, sys.exception()))
        undo.enter_context(self.saving())
        unsharded: dict[WeightSource, tuple[torch.Tensor, torch.Tensor]] = {}
        with outside_transforms():
            for parameters, key, weight in hooks.bindings:
                if parameters.get(key) is weight.sharded.param:
                    if weight not in unsharded:
                        whole = self._whole(weight)
                        unsharded[weight] = whole, stand_for(weight.sharded, whole)
                    parameters[key] = unsharded[weight][1]
                    undo.callback(parameters.__setitem__, key, weight.sharded.param)
            before = None if hooks.is_tried else [digest(whole) for whole, _ in unsharded.values()]
        undo.callback(self._keep_edits, hooks, unsharded, before)
        if (checkpoint := vars(module).get(_CHECKPOINT)) is not None and not in_backward():
            vars(module)[_CHECKPOINT] = functools.partial(self._checkpoint, checkpoint, module)
            undo.callback(vars(module).__setitem__, _CHECKPOINT, checkpoint)

    def _checkpoint(
        self, checkpoint: Callable[..., Any], block: nn.Module, forward: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """transformers runs a block's `forward` again without its hooks, which would gather each weight alone."""

        def run(*args: Any, **kwargs: Any) -> Any:
            with nullcontext() if torch.compiler.is_compiling() or not in_backward() else self.unsharded(block):
                return forward(*args, **kwargs)

        return checkpoint(run, *args, **kwargs)

    def leave(self, module: nn.Module) -> None:
        if not self._calls or self._calls[-1][0] is not module:
            return  # an earlier hook raised, and `enter` never ran
        _module, undo, exception_at_entry = self._calls[-1]
        try:
            undo.close()
        finally:
            self._calls.pop()
        if not self._calls and not in_backward() and sys.exception() is exception_at_entry:
            self._end(EndOf.FORWARD, self._reads_at_entry)

    def _note_read(self) -> bool:
        """Returns whether it is for a backward pass."""
        self._shard_reads += 1
        if backward := in_backward():
            self._on_backward()
        return backward

    def _whole(self, weight: WeightSource) -> torch.Tensor:
        if self._mirrors.of(weight) is None:
            return self.gather(weight.sharded.unit).wholes[weight.sharded]
        mirror = self._mirrors.open(weight)
        mirror.exposed = True
        return mirror.tensor

    def _keep_edits(
        self,
        hooks: _UnshardHooks,
        unsharded: Mapping[WeightSource, tuple[torch.Tensor, torch.Tensor]],
        before: list[int] | None,
    ) -> None:
        """After a call: what it did through `.data`, which no version counts."""
        with outside_transforms(), torch.no_grad():
            if before is not None:
                hooks.is_tried = True
                hooks.edits |= before != [digest(whole) for whole, _ in unsharded.values()]
            may_have_edited = hooks.edits or has_forward_hooks(hooks.owners)
            for weight, (whole, given) in unsharded.items():
                if replaced := given.data_ptr() != whole.data_ptr():
                    weight.sharded.check_like(given, weight.sharded.shape)
                    whole.data.copy_(given)
                if (replaced or may_have_edited) and not self._mirrors.is_pinned(weight):
                    weight.adopt(whole)

    def _end(self, which: EndOf, reads_before: int) -> None:
        with outside_transforms():
            # One rank may run alone on pinned weights.
            if self._shard_reads > reads_before or not any(map(self._mirrors.is_pinned, self._weights.values())):
                self._mesh.lockstep.end_of(which)
            self.end_pass()

    def _hook(self, model: nn.Module, blocks: Mapping[str, nn.Module]) -> None:
        """A block gets all the weights in it. Any other module gets its own, and nothing in a block is hooked.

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
                (parameters_of(owner), key, uncut[id(param)])
                for owner in owners
                for key, param in parameters_of(owner).items()
                if id(param) in uncut
            ]
            hooks = self._hooks[module] = _UnshardHooks(self, owners, bindings)
            self._attachments.append(module.register_forward_pre_hook(hooks.enter, prepend=True))
            self._attachments.append(module.register_forward_hook(hooks.leave, always_call=True))
        if hasattr(model, "generate"):
            self._attachments.append(Override(model, "generate", self.generate_in_step))

    def generate_in_step(self, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A rank whose text ends early must go on serving the others' all-gathers."""
        reads_before = self._shard_reads
        with self.running():
            result = generate(*args, **kwargs)
        self._end(EndOf.GENERATE, reads_before)
        return result
