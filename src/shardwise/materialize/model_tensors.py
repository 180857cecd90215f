"""Every place where a model keeps a tensor."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import nn

from shardwise.policy.tree import dotted
from shardwise.torch_internals import buffers_of, is_persistent, parameters_of

_MODULE_INTERNALS = frozenset(vars(nn.Module()))


@dataclass(eq=False)
class ModelTensor:
    """One tensor under all its names. The first is the one in `named_parameters()` or `named_buffers()`."""

    tensor: torch.Tensor
    is_parameter: bool
    names: list[str] = field(default_factory=list)
    saved_names: list[str] = field(default_factory=list)  # those that are in `state_dict()`

    @property
    def name(self) -> str:
        return self.names[0]


def attribute_tensors(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Tensors that a module holds without registering them, alone or in lists, tuples and dictionaries."""
    pending = [(name, value) for name, value in vars(module).copy().items() if name not in _MODULE_INTERNALS]
    seen = set()
    for name, value in pending:
        if issubclass(type(value), torch.Tensor):
            yield name, value
        elif issubclass(type(value), list | tuple | dict) and id(value) not in seen:
            seen.add(id(value))
            items = value.items() if isinstance(value, dict) else enumerate(value)
            pending += [(f"{name}[{key}]", item) for key, item in items if not isinstance(item, str | int | float)]


def model_tensors(model: nn.Module) -> list[ModelTensor]:
    """Parameters, then buffers, then plain attributes. Looks at no tensor's values."""
    entries: dict[int, ModelTensor] = {}

    def add(prefix: str, name: str, tensor: torch.Tensor | None, is_parameter: bool, saved: bool) -> None:
        if tensor is not None:
            entry = entries.setdefault(id(tensor), ModelTensor(tensor, is_parameter))
            entry.names.append(dotted(prefix, name))
            if saved:
                entry.saved_names.append(entry.names[-1])

    modules = list(model.named_modules(remove_duplicate=False))
    for prefix, module in modules:
        for name, parameter in parameters_of(module).items():
            add(prefix, name, parameter, True, True)
    for prefix, module in modules:
        for name, buffer in buffers_of(module).items():
            add(prefix, name, buffer, False, is_persistent(module, name))
    for prefix, module in modules:
        for name, tensor in attribute_tensors(module):
            add(prefix, name, tensor, False, False)
    return list(entries.values())
