"""A model with PEFT's adapters, seen as the base model that its weight files know. Imports no PEFT."""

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
    tensors: dict[str, ModelTensor] = field(default_factory=dict)  # each with its names in the base model
    copies: dict[str, str] = field(default_factory=dict)  # a tensor of `modules_to_save`: the one that it starts as
    added: list[str] = field(default_factory=list)  # the adapters' own tensors


def as_it_is(model: nn.Module, entries: Sequence[ModelTensor]) -> Base:
    modules = {name for name, _ in model.named_modules(remove_duplicate=False)}
    return Base(model, modules, {entry.name: entry for entry in entries})


def without_adapters(model: nn.Module, entries: Sequence[ModelTensor]) -> Base:
    if "peft" not in sys.modules:
        return as_it_is(model, entries)
    places = {name: (bare, copied) for name, bare, copied in _places(model, "", "", False)}
    base, copies = Base(unwrapped(model), {bare for bare, _ in places.values()}), {}

    def in_base(names: Sequence[str], copied: bool) -> list[str]:
        owners = ((places.get(name.rpartition(".")[0]), name.rpartition(".")[2]) for name in names)
        return [dotted(place[0], leaf) for place, leaf in owners if place is not None and place[1] == copied]

    for entry in entries:
        if names := in_base(entry.names, False):
            base.tensors[entry.name] = ModelTensor(
                entry.tensor, entry.is_parameter, names, in_base(entry.saved_names, False)
            )
        elif names := in_base(entry.names, True):
            copies[entry] = names[0]
        elif entry.saved_names:
            base.added.append(entry.name)
    originals = {name: first for first, entry in base.tensors.items() for name in entry.names}
    for entry, name in copies.items():
        if name in originals and _is_untouched(entry.tensor, base.tensors[originals[name]].tensor):
            base.copies[entry.name] = originals[name]
        elif entry.saved_names:
            base.added.append(entry.name)
    return base


def unwrapped(module: nn.Module) -> nn.Module:
    """The model or the layer that PEFT wrapped, or the module itself."""
    while inner := _inner_names(module):
        module = next(child for name in inner if (child := children_of(module).get(name)) is not None)
    return module


def refuse_starts_from_other_weights(model: nn.Module, base: Base, training: bool) -> None:
    """Some adapters are computed from the base's weights as they are made, and some change those weights."""
    has_values = not all(entry.tensor.is_meta for entry in base.tensors.values() if entry.is_parameter)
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
