"""The settings under which a loss has a second derivative, and putting everything back afterwards."""

import random
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import checkpoint

from shardwise.nn.modes import plain_pass
from shardwise.torch_internals import buffers_of, grad_hooks, plain_subclasses, uncompiled

# transformers' settings, each with its values that are made of ordinary operations. The last replaces any other.
_PLAIN_IMPLEMENTATIONS = {
    "_attn_implementation_internal": (None, "sdpa", "eager"),
    "_experts_implementation_internal": (None, "batched_mm", "eager"),
}


@contextmanager
def twice_differentiable(model: nn.Module | None) -> Iterator[None]:
    """Around a forward pass: no fused attention, no compiled code and no activation checkpointing."""
    modules = [] if model is None else list(model.modules())
    with ExitStack() as undo:
        undo.enter_context(sdpa_kernel(SDPBackend.MATH))
        undo.enter_context(uncompiled())
        undo.enter_context(plain_pass())
        for config in (vars(module).get("config") for module in modules):
            for setting, plain in _PLAIN_IMPLEMENTATIONS.items():
                if getattr(config, setting, None) not in plain:
                    _replace(undo, config, setting, plain[-1])
        if any(isinstance(module, nn.RNNBase) for module in modules) and torch.backends.cudnn.enabled:
            _replace(undo, torch.backends.cudnn, "enabled", False)
        _bypass_checkpointing(undo)
        yield


def _replace(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _bypass_checkpointing(undo: ExitStack) -> None:
    """The reentrant kind has no second derivative, and the other would run the model again for every product.

    Neither would save memory, since the gradient's graph keeps the activations. torch has no switch for this, so the
    two names that `checkpoint` looks up are replaced, with effect on this thread only.
    """
    thread = threading.get_ident()

    def here(replacement: Callable[..., Any], usual: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: (replacement if threading.get_ident() == thread else usual)(*args, **kwargs)

    def call(function: Callable[..., Any], _preserve_rng_state: bool, *args: Any) -> Any:
        return function(*args)

    def around(*_: Any, **__: Any) -> Iterator[None]:
        yield

    reentrant = SimpleNamespace(apply=here(call, checkpoint.CheckpointFunction.apply))
    _replace(undo, checkpoint, "CheckpointFunction", reentrant)
    name = "_checkpoint_without_reentrant_generator"
    _replace(undo, checkpoint, name, here(around, getattr(checkpoint, name)))


@contextmanager
def left_as_found(model: nn.Module) -> Iterator[None]:
    """Restores the random state, and the modules' buffers and attributes, which a forward pass may change."""
    devices = {param.device.index for param in model.parameters() if param.device.type == "cuda"}
    with ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng(devices, device_type="cuda"))
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        torch.clear_autocast_cache()  # a cast made without gradients would hide its weight
        undo.callback(torch.clear_autocast_cache)
        copies = {id(buffer): buffer.clone() for buffer in model.buffers() if not nn.parameter.is_lazy(buffer)}
        for module in model.modules():
            undo.callback(_restore, vars(module), dict(vars(module)))
            undo.callback(_restore, buffers_of(module), dict(buffers_of(module)))
            buffers_of(module).update({name: copies.get(id(each), each) for name, each in buffers_of(module).items()})
        yield


def _restore(mapping: dict[str, Any], contents: dict[str, Any]) -> None:
    mapping.clear()
    mapping.update(contents)


@contextmanager
def without_hooks(params: Sequence[Tensor]) -> Iterator[None]:
    """A user's gradient hooks are no part of the loss, and must not see passes that give no gradient."""
    with ExitStack() as undo:
        with plain_subclasses():
            for hooks in filter(None, map(grad_hooks, params)):
                undo.callback(hooks.update, dict(hooks))
                hooks.clear()
        yield
