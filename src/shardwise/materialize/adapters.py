"""A model with PEFT's adapters, seen as the base model that its weight files know. Imports no PEFT."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from shardwise.errors import ModelError
from shardwise.materialize.model_tensors import ModelTensor
from shardwise.policy.tree import dotted
from shardwise.torch_internals import children_of

_ORIGINALS = ("base_layer", "original_module", "token_adapter")  # what a wrapped layer becomes in its wrapper
_INDEPENDENT_STARTS = ("gaussian", "eva", "orthogonal", "nora")  # the other `init_lora_weights` look at the base


@dataclass
class Base:
    """Tensors are given by their first names in the whole model."""

    model: nn.Module
    modules: set[str]  # by their names in the base model
    slots: dict[str, ModelTensor] = field(default_factory=dict)  # each slot has its names in the base model
    copies: dict[str, str] = field(default_factory=dict)  # a tensor of `modules_to_save`: the one that it starts as
    added: list[str] = field(default_factory=list)  # the adapters' own tensors


def as_it_is(model: nn.Module, slots: Sequence[ModelTensor]) -> Base:
    modules = {name for name, _ in model.named_modules(remove_duplicate=False)}
    return Base(model, modules, {slot.names[0]: slot for slot in slots})


def without_adapters(model: nn.Module, slots: Sequence[ModelTensor]) -> Base:
    if "peft" not in sys.modules:
        return as_it_is(model, slots)
    places = {name: (bare, copied) for name, bare, copied in _places(model, "", "", False)}
    base, copies = Base(unwrapped(model), {bare for bare, _ in places.values()}), {}

    def in_base(names: Sequence[str], copied: bool) -> list[str]:
        owners = ((places.get(name.rpartition(".")[0]), name.rpartition(".")[2]) for name in names)
        return [dotted(place[0], leaf) for place, leaf in owners if place is not None and place[1] == copied]

    for slot in slots:
        if names := in_base(slot.names, False):
            base.slots[slot.names[0]] = ModelTensor(
                slot.tensor, slot.is_parameter, names, in_base(slot.saved_names, False)
            )
        elif names := in_base(slot.names, True):
            copies[slot] = names[0]
        elif slot.saved_names:
            base.added.append(slot.names[0])
    originals = {name: first for first, slot in base.slots.items() for name in slot.names}
    for slot, name in copies.items():
        if name in originals and _is_untouched(slot.tensor, base.slots[originals[name]].tensor):
            base.copies[slot.names[0]] = originals[name]
        elif slot.saved_names:
            base.added.append(slot.names[0])
    return base


def unwrapped(module: nn.Module) -> nn.Module:
    """The model or the layer that PEFT wrapped, or the module itself."""
    while inner := _inner_names(module):
        module = next(child for name in inner if (child := children_of(module).get(name)) is not None)
    return module


def refuse_starts_from_other_weights(model: nn.Module, base: Base, training: bool) -> None:
    """Some adapters are computed from the base's weights as they are made, and some change those weights."""
    has_values = not all(slot.tensor.is_meta for slot in base.slots.values() if slot.is_parameter)
    configs = [c for each in model.modules() for c in (vars(each).get("peft_config") or {}).values()]
    for config in configs if base.added else ():
        start, settings = getattr(config, "init_lora_weights", True), []
        if isinstance(start, str) and start.lower() not in _INDEPENDENT_STARTS:
            settings.append(f"init_lora_weights={start!r}")
        if training and has_values:
            settings += [name for name in ("use_dora", "trainable_token_indices") if getattr(config, name, None)]
        if settings:
            raise ModelError(
                f"With {settings[0]}, PEFT makes the adapter from the base's weights, so no others can be loaded "
                "under it afterwards. Load the base model with from_pretrained, add the adapter, and name no weights."
            )


def _inner_names(module: nn.Module) -> tuple[str, ...]:
    """For a wrapper of PEFT's, the names under which it may hold what it wraps."""
    if "peft" not in sys.modules:
        return ()
    from peft import PeftMixedModel, PeftModel
    from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    wrapper: Any = module
    if isinstance(wrapper, PeftModel | PeftMixedModel):
        return ("base_model",)
    if isinstance(wrapper, BaseTuner):
        return ("model",)
    wraps = isinstance(wrapper, BaseTunerLayer | AuxiliaryTrainingWrapper)
    return tuple(name for name in _ORIGINALS if wraps and children_of(module).get(name) is not None)


def _places(module: nn.Module, name: str, bare: str, copied: bool) -> Iterator[tuple[str, str, bool]]:
    """The base's modules and their copies, as (name in the whole model, name in the base, whether it is a copy)."""
    inner = _inner_names(module)
    if not inner:
        yield name, bare, copied
    for key, child in children_of(module).items():
        if child is None:
            continue
        if not inner or key in inner:
            yield from _places(child, dotted(name, key), bare if inner else dotted(bare, key), copied)
        elif key == "modules_to_save":
            for adapter, copy in child.named_children():
                yield from _places(copy, dotted(name, f"{key}.{adapter}"), bare, True)


def _is_untouched(copy: torch.Tensor, original: torch.Tensor) -> bool:
    """A copy with values of its own came from a trained adapter."""
    if copy.shape != original.shape:
        return False
    return copy.is_meta or (not original.is_meta and torch.equal(copy.to(original), original))
