"""`generate` in training: the weights are all-gathered once, and the inference engine's decoder reads them.

The decoder gets a twin of the model that has no hooks and shares the weights' memory. It draws its samples as
transformers does, so a seed gives the text of the plain model.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from shardwise.config.launchers import launcher_number
from shardwise.infer.generate import Generation, GenerationPath
from shardwise.infer.group import ServingGroup
from shardwise.loading.outline import copy_with
from shardwise.parallel.overrides import Override
from shardwise.policy import Policy
from shardwise.torch_internals import forward_hooks
from shardwise.train.host_memory import free_host_memory
from shardwise.train.zero.state import Zero

_TAKEN_OVER = ("forward", "generate", "zero_grad")
_OUR_HOOKS = ("shardwise.", "transformers.utils.output_capturing")
_ONLY_FOR_TRAINING = ("make_inputs_require_grads", "_fused_forward")  # of transformers and PEFT; of TRL
_ROOM = 0.5  # the share of the free memory that the whole weights may take, unless the config asks for them


class HybridGeneration:
    def __init__(self, model: nn.Module, zero: Zero, policy: Policy | None, is_asked: bool) -> None:
        """For a model whose weights are whole or sharded by ZeRO alone. Any one rank may generate."""
        self._zero, self._policy, self._is_asked = zero, policy, is_asked
        self._group, self._is_running = ServingGroup(zero.mesh), False
        self.last_path: GenerationPath | None = None
        self.overrides = [Override(each, "generate", partial(self.generate, each)) for each in _generating(model)]

    def generate(self, model: nn.Module, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        stage3 = self._zero.stage3
        if self._is_running or (stage3 is not None and stage3.in_pass):
            return plain(*args, **kwargs)
        if not self._is_asked and not self._fits(model):
            self.last_path = GenerationPath("model", "the whole weights do not fit")
            return plain(*args, **kwargs)
        # A GPU's graphs are captured anew for each call, so only where the config asks for them.
        on_gpu = self._zero.mesh.device.type == "cuda"
        reason = "hybrid_engine is not enabled" if on_gpu and not self._is_asked else _difference(model)
        with self._whole_weights(model) as wholes:
            if reason:
                self.last_path = GenerationPath("model", reason)
                return plain(*args, **kwargs)
            with _twin(model, wholes) as twin:
                run = partial(self._decode, twin, on_gpu, args, kwargs)
                return run() if stage3 is None else stage3.generate_in_step(run)

    def _decode(self, twin: nn.Module, graphs: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The decoder holds views of the weights, and ends with this call."""
        generation = Generation(twin, self._policy, self._group, graphs, draws_as_torch=True)
        result, self.last_path = generation(twin, args, kwargs), generation.last_path
        return result

    @contextmanager
    def _whole_weights(self, model: nn.Module) -> Iterator[dict[int, torch.Tensor]]:
        """By the parameters' ids. While these views live, the model's own passes gather nothing either."""
        zero, wholes, self._is_running = self._zero, {}, True
        try:
            for param in model.parameters():
                source = zero.weights.get(zero.params.get(id(param)))  # type: ignore[arg-type]
                wholes[id(param)] = (param if source is None else zero.mirrors.open(source).tensor).detach()
            yield wholes
        finally:
            self._is_running = False
            wholes.clear()
            if zero.stage3 is not None:
                zero.stage3.end_pass()  # which frees them

    def _fits(self, model: nn.Module) -> bool:
        zero, device = self._zero, self._zero.mesh.device
        sharded = (zero.params.get(id(param)) for param in model.parameters())
        missing = [each for each in sharded if each in zero.weights and zero.mirrors.of(zero.weights[each]) is None]
        if device.type == "cuda":
            cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            free = torch.cuda.mem_get_info(device)[0] + cached
        else:
            free = free_host_memory() // launcher_number("LOCAL_WORLD_SIZE", zero.mesh.world_size)
        return sum(each.param.numel() * each.dtype.itemsize for each in missing) <= _ROOM * free


def _generating(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules that generate."""
    if callable(getattr(type(module), "generate", None)):
        yield module
    else:
        yield from (found for child in module.children() for found in _generating(child))


def _difference(model: nn.Module) -> str | None:
    """Why the twin would not do what the model does."""
    if not type(model).__module__.startswith(("transformers.", "peft.")):
        return "the model is no class of transformers or PEFT"
    for name, module in model.named_modules():
        hooks = (getattr(hook, "func", hook) for hook in forward_hooks(module))
        if not all(_is_ours(hook) for hook in hooks):
            return f"{name or 'the model'} has a forward hook"
        if (own := vars(module).get("forward")) is not None and not _is_ours(own):
            return f"the forward of {name or 'the model'} was replaced"
        chances = [value for key, value in vars(module).items() if key == "p" or key.endswith(("dropout", "layerdrop"))]
        if module.training and any(isinstance(value, float) and value > 0 for value in chances):
            return f"{name} has dropout, and is in training mode"
    return None


def _is_ours(function: Any) -> bool:
    if isinstance(function, Override):
        return function.replaced is None or _is_ours(function.replaced)
    name = getattr(getattr(function, "__code__", None), "co_name", "")
    return name in _ONLY_FOR_TRAINING or str(getattr(function, "__module__", "")).startswith(_OUR_HOOKS)


@contextmanager
def _twin(model: nn.Module, wholes: dict[int, torch.Tensor]) -> Iterator[nn.Module]:
    twin = copy_with(model, lambda param: nn.Parameter(wholes[id(param)], requires_grad=False))
    for module in twin.modules():
        for name in _TAKEN_OVER:
            vars(module).pop(name, None)
    try:
        yield twin.eval()
    finally:
        for param in twin.parameters():  # a cycle may keep the twin alive, but must not keep the weights
            param.data = param.data.new_empty(0)
