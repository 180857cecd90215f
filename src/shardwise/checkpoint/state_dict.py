"""What a model's `state_dict()` has: hooks may rename, remove or compute tensors, and modules may add extra state."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from shardwise.errors import ModelError
from shardwise.materialize.model_tensors import ModelTensor, model_tensors

EXTRA_STATE = "_extra_state"  # the key of a module's `get_extra_state()`


class StateDict(NamedTuple):
    """Each part by key."""

    held: dict[str, ModelTensor]  # the model's own parameters and buffers
    computed: dict[str, Any]
    extra: dict[str, Any]


def read_state_dict(model: nn.Module) -> StateDict:
    """Reads no parameter's values, unless a hook does."""
    tensors, keys = {id(each.tensor): each for each in model_tensors(model)}, dict[int, list[str]]()
    state = StateDict({}, {}, {})
    for key, value in model.state_dict(keep_vars=True).items():
        if key.rpartition(".")[2] == EXTRA_STATE:
            state.extra[key] = value
        elif id(value) in tensors:
            keys.setdefault(id(value), []).append(key)
        else:
            state.computed[key] = value
    state.held.update({key: each for identity, each in tensors.items() for key in keys.get(identity, ())})
    return state


def extra_state_key(module: str) -> str:
    return f"{module}.{EXTRA_STATE}".lstrip(".")


def as_stored(values: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Refuses what safetensors cannot hold. None is no state."""
    for key, value in values.items():
        if value is not None and not (isinstance(value, torch.Tensor) and value.layout == torch.strided):
            raise ModelError(
                f"{key} of the model's state_dict() is a {type(value).__name__}, and safetensors holds only dense "
                "tensors. Make it one, or call engine.save_16bit_model, which writes any state dict."
            )
    return {key: value.detach() for key, value in values.items() if value is not None}
