"""Where a model's `state_dict()` is not just its tensors under their names: extra state, and what hooks do."""

from __future__ import annotations

from collections.abc import Iterable

from torch import nn

from shardwise.materialize.model_tensors import ModelTensor
from shardwise.torch_internals import SAVING_METHOD, state_dict_hooks

EXTRA_STATE = "_extra_state"


def takers_of_extra_state(model: nn.Module) -> dict[str, nn.Module]:
    """By the key of their state."""
    return {
        f"{name}.{EXTRA_STATE}".lstrip("."): module
        for name, module in model.named_modules(remove_duplicate=False)
        if type(module).set_extra_state is not nn.Module.set_extra_state
    }


def hooked_keys(model: nn.Module, slots: Iterable[ModelTensor]) -> tuple[dict[str, str], set[ModelTensor]]:
    """The keys that hooks give to tensors in place of their names, and the tensors that they leave out."""
    if not any(state_dict_hooks(module) or _overrides_saving(module) for module in model.modules()):
        return {}, set()
    saved = {id(slot.tensor): slot for slot in slots if slot.saved_names}
    state = model.state_dict(keep_vars=True)
    held = {key: saved[id(value)] for key, value in state.items() if id(value) in saved}
    renamed = {key: slot.saved_names[0] for key, slot in held.items() if key not in slot.saved_names}
    absent = set(saved.values()) - set(held.values())
    return renamed, {slot for slot in absent if state.keys().isdisjoint(slot.saved_names)}


def _overrides_saving(module: nn.Module) -> bool:
    methods = ("state_dict", SAVING_METHOD)
    return any(getattr(type(module), name) is not getattr(nn.Module, name) for name in methods)
