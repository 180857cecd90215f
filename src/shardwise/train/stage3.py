"""Stage 3: lends each module its whole weights for the length of its call."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.utils._python_dispatch import _disable_current_modes

from shardwise.comm import Mesh
from shardwise.comm.lockstep import Pause
from shardwise.errors import UsageError
from shardwise.train.gathered import GatherCache, Gathered
from shardwise.train.offload.residence import Residence
from shardwise.train.parameter import LINK, WatchedWeight, mentions_data, shard_parameter
from shardwise.train.saved import SavedWeights
from shardwise.train.slots import Slot, Unit, enclosing_names

_Binding = tuple[dict[str, Any], str, Slot]  # a module's `_parameters`, a key in it, and what belongs there


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _outside_transforms() -> AbstractContextManager[Any]:
    """Gathering is no part of the model, so selective checkpointing and `torch.func` must not see it."""
    if not torch._C._len_torch_dispatch_stack() and not torch._C._are_functorch_transforms_active():
        return nullcontext()
    stack = ExitStack()
    stack.enter_context(_disable_current_modes())
    stack.enter_context(temporarily_clear_interpreter_stack())
    return stack


class StandFor(torch.autograd.Function):
    """Makes a gathered weight stand for its parameter, which so gets its gradient as it does at the other stages."""

    @staticmethod
    def forward(ctx: Any, param: nn.Parameter, whole: list[torch.Tensor]) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return whole[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> tuple[torch.Tensor | None, None]:
        # A linear layer's gradient is a view, and autograd adds a tied weight's other gradient to a view out of place.
        return grad if grad is None or torch.is_grad_enabled() else grad.detach(), None


def _stand_for_parameter(slot: Slot, whole: torch.Tensor) -> torch.Tensor:
    return StandFor.apply(slot.param, [whole])


class Stage3:
    def __init__(
        self,
        model: nn.Module,
        blocks: Mapping[str, nn.Module],
        units: Sequence[Unit],
        mesh: Mesh,
        residence: Residence,
        on_backward: Callable[[], object],
    ) -> None:
        self._mesh, self._on_backward = mesh, on_backward
        self.cache = GatherCache(units, mesh, residence)
        self.saved = SavedWeights(self.cache, self._gather)
        self.pinned: dict[Slot, torch.Tensor] = {}  # whole weights inside `GatheredParameters`
        self.attach = _stand_for_parameter
        self.listing_state = False
        self._shard_reads = self._reads_at_entry = 0
        self._calls: list[tuple[nn.Module, ExitStack, BaseException | None]] = []
        slots = {id(slot.param): slot for unit in units for slot in unit.slots}
        self._hook(model, blocks, slots)
        for slot in slots.values():
            shard_parameter(slot, self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise UsageError("A stage-3 model cannot be copied or pickled. Copy it before initialize, or export it.")

    def is_pinned(self, slot: Slot) -> bool:
        return slot in self.pinned

    def weight(self, slot: Slot, differentiable: bool) -> torch.Tensor:
        with _outside_transforms():
            whole = self.pinned[slot] if slot in self.pinned else self._gather(slot.unit).wholes[slot]
            if differentiable and torch.is_grad_enabled() and slot.param.requires_grad:
                weight = self.attach(slot, whole)
            else:
                weight = whole.detach()
        weight.__dict__.update(item for item in slot.param.__dict__.items() if item[0] != LINK)
        return weight

    def assign(self, slot: Slot, whole: torch.Tensor) -> None:
        slot.check_like(whole)
        if slot in self.pinned:
            self.pinned[slot] = whole.clone(memory_format=torch.contiguous_format)
        else:
            self.cache.replace(slot, whole)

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

    def _pause(self, pause: Pause, reads_before: int) -> None:
        with _outside_transforms():
            if not self.pinned or self._shard_reads > reads_before:  # one rank may run alone on pinned weights
                self._mesh.lockstep.pause(pause)
            self.cache.end_pass()

    def _gather(self, unit: Unit) -> Gathered:
        backward = in_backward()
        in_pass = backward or bool(self._calls)
        if backward:
            self._on_backward()
        self._shard_reads += 1
        with _outside_transforms():
            gathered = self.cache.get(unit, backward, in_pass)
            if not in_pass:  # another rank may not have had this unit at hand, and no end of a pass will wait for it
                self._mesh.lockstep.pause(Pause.AFTER_FORWARD)
        return gathered

    def _hook(self, model: nn.Module, blocks: Mapping[str, nn.Module], slots: Mapping[int, Slot]) -> None:
        """A block is lent all the weights in it. Any other module is lent its own, and nothing in a block is hooked."""
        for name, module in model.named_modules():
            if module._parameters:
                module.register_state_dict_pre_hook(functools.partial(self._mark_listing, True))
                module.register_state_dict_post_hook(functools.partial(self._mark_listing, False))
            inside_block = name and any(outer in blocks for outer in enclosing_names(name))
            if inside_block or next(module.parameters(), None) is None:
                continue
            owners = list(module.modules()) if name in blocks else [module]
            watch = any(mentions_data(type(owner)) for owner in owners)  # type: ignore[arg-type]
            bindings = [
                (owner._parameters, key, slots[id(param)])
                for owner in owners
                for key, param in owner._parameters.items()
                if param is not None
            ]
            module.register_forward_pre_hook(functools.partial(self._enter, bindings, watch), prepend=True)
            module.register_forward_hook(self._leave, always_call=True)
        if hasattr(model, "generate"):
            model.generate = self._pausing_after(model.generate)  # type: ignore[arg-type, assignment]

    def _mark_listing(self, listing: bool, *_: Any) -> None:
        self.listing_state = listing

    @torch.compiler.disable
    def _enter(self, bindings: Sequence[_Binding], watch: bool, module: nn.Module, _: Any) -> None:
        undo = ExitStack()
        if not self._calls:
            self._reads_at_entry = self._shard_reads
        self._calls.append((module, undo, sys.exception()))
        undo.enter_context(self.saving())
        lent: dict[Slot, torch.Tensor] = {}
        for parameters, key, slot in bindings:
            if parameters.get(key) is slot.param:
                if slot not in lent:
                    lent[slot] = self.weight(slot, differentiable=True)
                    if watch:
                        lent[slot].__class__ = WatchedWeight
                parameters[key] = lent[slot]
                undo.callback(parameters.__setitem__, key, slot.param)

    @torch.compiler.disable
    def _leave(self, module: nn.Module, *_: Any) -> None:
        if not self._calls or self._calls[-1][0] is not module:
            return  # an earlier hook raised, and `_enter` never ran
        _module, undo, exception_at_entry = self._calls.pop()
        undo.close()
        if not self._calls and not in_backward() and sys.exception() is exception_at_entry:
            self._pause(Pause.AFTER_FORWARD, self._reads_at_entry)

    def _pausing_after(self, generate: Callable[..., Any]) -> Callable[..., Any]:
        """A rank whose text ends early must go on lending its shards to the others."""

        @functools.wraps(generate)
        def generate_in_step(*args: Any, **kwargs: Any) -> Any:
            reads_before = self._shard_reads
            with self.running():
                result = generate(*args, **kwargs)
            self._pause(Pause.AFTER_GENERATE, reads_before)
            return result

        return generate_in_step
