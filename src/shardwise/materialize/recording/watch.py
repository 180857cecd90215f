"""Recording goes on after the `with OnDevice(...)` block, for `model.apply(init)`, `model.half()` or a deep copy.

Nothing else would show that `weight.data.normal_()` was called on a meta tensor, and the edit would be lost in silence.
So until a recorded tensor gets real data, it is an instance of a subclass of its own class that keeps recording.
"""

import gc
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import nn

from shardwise.materialize.model_tensors import attribute_tensors
from shardwise.materialize.recording.recorder import Recorder, call_recorded
from shardwise.materialize.recording.replay import is_recorded
from shardwise.torch_internals import (
    dispatch_modes,
    no_torch_function,
    plain_subclasses,
    torch_function_off,
    tree_leaves,
)


def watch_modules() -> None:
    """Watch the recorded tensors of all modules. Only the collector knows them all: a deep copy calls no hook."""
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if type.__subclasscheck__(nn.Module, kind)}
    with torch_function_off():
        for module in [found for found in objects if type(found) in kinds]:
            held = vars(module)  # a constructor that raised may have left it empty
            registered = [*held.get("_parameters", {}).values(), *held.get("_buffers", {}).values()]
            for tensor in (*registered, *(tensor for _, tensor in attribute_tensors(module))):
                _watch(tensor)


def unwatch(tensor: torch.Tensor) -> None:
    """Give a tensor its own class back."""
    original = vars(type(tensor)).get("_unwatched")
    if original is not None:
        # Given a subclass, `nn.Parameter(...)` only marks it.
        marked = original is torch.Tensor and vars(tensor).pop("_is_param", False)
        tensor.__class__ = nn.Parameter if marked else original


def _watch(value: Any) -> None:
    kind: Any = type(value)
    plain = kind is torch.Tensor or getattr(kind, "__torch_function__", None) is no_torch_function
    if plain and is_recorded(value):
        value.__class__ = _watching(kind)


@cache
def _watching(kind: type) -> type:
    members = {name: _as_original(name) for name in ("__deepcopy__", "__reduce_ex__", "__repr__")}
    return type(kind.__name__, (kind,), {**members, "_unwatched": kind, "__torch_function__": classmethod(_intercept)})


def _is_recording() -> bool:
    return any(isinstance(mode, Recorder) for mode in dispatch_modes())


def _recording() -> AbstractContextManager[Any]:
    return nullcontext() if _is_recording() else Recorder()


def _intercept(cls: type, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
    with plain_subclasses():
        if _is_recording():
            return func(*args, **(kwargs or {}))
        with Recorder():
            result = call_recorded(func, args, kwargs or {})
        for leaf in tree_leaves(result):
            _watch(leaf)
    return result


def _as_original(name: str) -> Callable[..., Any]:
    """A method that builds on the tensor's exact class."""

    def method(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        unwatch(self)
        try:
            with _recording():
                result = getattr(self, name)(*args, **kwargs)
        finally:
            _watch(self)
        _watch(result)
        return result

    return method
