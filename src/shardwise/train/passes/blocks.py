"""Runs each block's `forward` as the config asks. The hooks that gather and agree stay outside, on its call."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from shardwise.config.schema import StepSettings
from shardwise.kernels.heap import trim_heap
from shardwise.layout import TENSOR
from shardwise.nn.hooks import has_backward_hooks, has_forward_hooks
from shardwise.nn.modes import is_plain_pass
from shardwise.parallel.agreement import generators_for
from shardwise.parallel.caches import drop_unasked_caches, is_cache
from shardwise.parallel.cuts import holding_cuts
from shardwise.parallel.notices import Notices
from shardwise.parallel.overrides import Override
from shardwise.parallel.trials import scratch_buffers
from shardwise.torch_internals import is_compiled, storage_address, tensors_in, without_always_call
from shardwise.train.passes.compiling import CannotCompile, CompiledBlocks
from shardwise.train.passes.host_activations import HostActivations
from shardwise.train.passes.recompute import recomputed
from shardwise.train.zero.state import Zero

_BLOCKS_A_TRIM = 3  # in the backward pass, where touching the pages again after each would cost a tenth


class BlockRunner:
    """It acts on passes that record gradients. Evaluation and generation run as they would without it."""

    def __init__(
        self,
        model: nn.Module,
        blocks: Mapping[str, nn.Module],
        zero: Zero,
        settings: StepSettings,
        routing: Collection[nn.Module],
    ) -> None:
        """The sizes inside a `routing` module depend on the values, so a block's graph breaks there."""
        self._routing, self._recomputed = set(routing), itertools.count()
        self._zero, self._settings, self._say = zero, settings, Notices(zero.mesh.rank == 0).say
        self._compiled: dict[tuple[type, str, bool], CompiledBlocks | None] = {}
        self._host = HostActivations(zero.mesh.device) if settings.offload_activations else None
        runnable = [block for block in blocks.values() if not isinstance(block, torch.jit.ScriptModule)]
        if not runnable:
            self._say("This model has no blocks to compile or recompute. Name them with policy=.")
        self.attachments: list[Any] = [
            Override(block, "forward", functools.partial(self._run, block, list(block.modules()))) for block in runnable
        ]
        self.attachments += drop_unasked_caches(model)

    def _run(
        self, block: nn.Module, modules: list[nn.Module], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if is_plain_pass() or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        if any(map(is_cache, (*args, *kwargs.values()))):
            self._say("A block that is given a cache is neither compiled nor recomputed. Pass use_cache=False.")
            return forward(*args, **kwargs)
        with ExitStack() as stack:
            recompute = self._settings.recompute
            if block.training and getattr(block, "gradient_checkpointing", False):  # ours takes its place
                recompute = "full" if recompute == "none" else recompute
                stack.enter_context(_without_own_checkpointing(block))
            routes = not self._routing.isdisjoint(modules)
            compiled = self._compiled_for(block, modules, forward, "none" if routes else recompute, routes)
            failure = None
            if compiled is not None and routes:
                forward = functools.partial(_in_pieces, compiled, modules, forward)
                recompute = "full" if recompute == "selective" else recompute  # which cannot see into compiled code
            elif compiled is not None:
                try:
                    with holding_cuts(modules), without_always_call(modules[1:]), self._offloading(block, args, kwargs):
                        return self._run_compiled(compiled, forward, args, kwargs)
                except CannotCompile as error:
                    failure = str(error)
            with self._offloading(block, args, kwargs):
                again, selective = functools.partial(self._again, block, modules), recompute == "selective"
                if recompute == "none":
                    output = forward(*args, **kwargs)
                else:
                    output = recomputed(forward, args, kwargs, selective, again, self._host)
                    self._trim_heap()
        if failure is not None:  # only now, since the compiler also reports the model's own errors
            self._compiled[type(block), recompute, routes] = None
            self._say(f"{type(block).__name__} runs eagerly, as it cannot be compiled whole: {failure}.")
        return output

    def _offloading(self, block: nn.Module, args: Any, kwargs: dict[str, Any]) -> AbstractContextManager[Any]:
        """The later arguments, such as a mask, are those of every block, and stay."""
        if self._host is None:
            return nullcontext()
        shared, stage3 = tensors_in((args, kwargs))[1:], self._zero.stage3
        leaves = [sharded.leaf for each in block.parameters() if (sharded := self._zero.params.get(id(each)))]
        staying = set(map(storage_address, (*block.parameters(), *leaves, *block.buffers(), *shared)))
        return self._host.saving(
            lambda each: storage_address(each) in staying or bool(stage3 and stage3.saved.reference_to(each))
        )

    def _compiled_for(
        self, block: nn.Module, modules: list[nn.Module], forward: Callable[..., Any], recompute: Any, routes: bool
    ) -> CompiledBlocks | None:
        if not self._settings.compile or is_compiled(forward):
            return None
        if has_forward_hooks(modules[1:]) or has_backward_hooks(modules[1:], of_weights=False):
            self._say(f"A {type(block).__name__} with a hook of yours inside runs eagerly.")
            return None
        if (key := (type(block), recompute, routes)) not in self._compiled:
            self._compiled[key] = CompiledBlocks(recompute, self._zero.mesh.partners.size > 1, whole=not routes)
        return self._compiled[key]

    def _run_compiled(self, compiled: CompiledBlocks, forward: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        mesh = self._zero.mesh
        if mesh.size(TENSOR) == 1:
            return compiled(forward, args, kwargs)
        generator = generators_for(mesh.device)[-1]
        before = generator.get_state()
        output = compiled(forward, args, kwargs)
        if torch.equal(before, generator.get_state()):
            return output
        generator.set_state(before)
        raise CannotCompile("it has dropout, for which each tensor-parallel rank takes a random stream of its own")

    @contextmanager
    def _again(self, block: nn.Module, modules: list[nn.Module]) -> Iterator[None]:
        """The weights are gathered once, for this and the block's backward pass. Running statistics count once."""
        stage3 = self._zero.stage3
        if next(self._recomputed) % _BLOCKS_A_TRIM == 0:
            self._trim_heap()
        unsharded = nullcontext() if stage3 is None else stage3.unsharded(block)
        with scratch_buffers(modules), unsharded, _without_own_checkpointing(block):
            yield

    def _trim_heap(self) -> None:
        """The graph's nodes break up what a recomputed block frees, and the next one could not reuse it."""
        if self._zero.mesh.device.type == "cpu":
            trim_heap()


def _in_pieces(compiled: CompiledBlocks, modules: list[nn.Module], forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    with without_always_call(modules[1:]):
        return compiled(forward, args, kwargs)


@contextmanager
def _without_own_checkpointing(block: nn.Module) -> Iterator[None]:
    if not getattr(block, "gradient_checkpointing", False):
        yield
        return
    vars(block)["gradient_checkpointing"] = False
    try:
        yield
    finally:
        vars(block)["gradient_checkpointing"] = True
