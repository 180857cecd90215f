"""Copies of a model's structure with tensors of our choice, for code that knows nothing of shards to work on."""

import copy
from collections.abc import Callable, Mapping

import torch
from torch import nn

from shardwise.checkpoint.matching import logical_name
from shardwise.layout import Shape
from shardwise.nn.packed_base import packing_of
from shardwise.torch_internals import children_of, parameters_of

_HOOKS = frozenset(name for name, value in vars(nn.Module()).items() if "hook" in name and isinstance(value, dict))
_HOOKS -= {"_state_dict_hooks"}  # they say what the model's files hold


class MetaCopy:
    """`model` is the copy: whole parameters on meta, and no forward hooks or wrappers such as torch.compile's."""

    def __init__(self, model: nn.Module, shapes: Mapping[int, Shape] | None = None) -> None:
        self.names: dict[torch.Tensor, str] = {}  # of the parameter that each stands for, in the real model
        real_names = {id(param): name for name, param in model.named_parameters()}

        def stand_in(param: nn.Parameter) -> nn.Parameter:
            shape = (shapes or {}).get(id(param), param.shape)
            dtype = (packing_of(param) or param).dtype
            made = nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), param.requires_grad)
            self.names[made] = real_names[id(param)]
            return made

        self.model = copy_with(model, stand_in)


def copy_with(module: nn.Module, replace: Callable[[nn.Parameter], nn.Parameter]) -> nn.Module:
    """Calls `replace` once for each parameter, in an order that is the same on every rank. Buffers are shared."""
    modules: dict[int, nn.Module] = {}
    params: dict[int, nn.Parameter | None] = {id(None): None}

    def copied(original: nn.Module) -> nn.Module:
        if wrapped := [child for name, child in original.named_children() if not logical_name(name)]:
            return copied(wrapped[0])
        if id(original) not in modules:
            made = modules[id(original)] = object.__new__(type(original))
            for name, value in vars(original).items():
                own = copy.copy(value) if isinstance(value, list | dict | set) else value
                vars(made)[name] = type(value)() if name in _HOOKS else own
            for name, param in parameters_of(original).items():
                if param is not None and id(param) not in params:
                    params[id(param)] = replace(param)
                parameters_of(made)[name] = params[id(param)]
            children_of(made).update(
                {name: copied(child) for name, child in children_of(original).items() if child is not None}
            )
        return modules[id(original)]

    return copied(module)
