"""transformers makes a cache of keys and values even in training, where it would be filled twice, or only in part."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

_NAMES = ("cache", "past_key_values")


def is_cache(value: Any) -> bool:
    return any(kind.__name__ == "Cache" for kind in type(value).__mro__)


def drop_unasked_caches(model: nn.Module, with_labels: bool = False) -> Iterator[RemovableHandle]:
    """In training, and if `with_labels`, wherever a loss is asked for."""
    hook = functools.partial(_without_cache, with_labels)
    for module in model.modules():
        if hasattr(type(module), "base_model_prefix") and "use_cache" in inspect.signature(module.forward).parameters:
            yield module.register_forward_pre_hook(hook, with_kwargs=True)


def _without_cache(with_labels: bool, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    is_unasked = kwargs.get("use_cache") is None and all(kwargs.get(name) is None for name in _NAMES)
    needs_none = (module.training and torch.is_grad_enabled()) or (with_labels and kwargs.get("labels") is not None)
    return (args, kwargs | {"use_cache": False}) if is_unasked and needs_none and len(args) < 3 else None
