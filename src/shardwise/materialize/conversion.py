"""Transformers' conversion mapping: how the tensors in a model's files relate to those in its `state_dict()`.

This is the only module that knows transformers' loading internals, and it imports them only for a transformers model.
"""

import copy
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from shardwise.errors import ModelError
from shardwise.storage import Tensors, TensorSpec


def is_transformers_model(module: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


@dataclass(eq=False)
class Conversion:
    """Some tensors that turn into some others: one renamed, or all experts stacked, or a fused matrix split."""

    target: str  # the name of the first output
    converter: Any = None  # None: only the name changes
    model: Any = None
    rename: Callable[[str], str] = str
    inputs: dict[str, str] = field(default_factory=dict)  # name: the converter's pattern that it matched

    def run(self, load: Callable[[str], Any]) -> dict[str, Any]:
        if self.converter is None:
            return {self.target: load(next(iter(self.inputs)))}
        converter = copy.deepcopy(self.converter)  # it collects its inputs in itself
        for name, pattern in self.inputs.items():
            converter.add_tensor(self.target, name, pattern, lambda name=name: load(name))
        outputs = converter.convert(self.target, model=self.model, config=self.model.config)
        return {self.rename(name): value[0] if isinstance(value, list) else value for name, value in outputs.items()}

    def output_specs(self, specs: dict[str, TensorSpec]) -> dict[str, TensorSpec]:
        if self.converter is None:
            return self.run(specs.__getitem__)
        outputs = self.run(lambda name: torch.empty(specs[name].shape, dtype=specs[name].dtype, device="meta"))
        return {name: TensorSpec(tuple(tensor.shape), tensor.dtype) for name, tensor in outputs.items()}


def loading_conversions(
    model: Any, keys: Iterable[str], names: Collection[str]
) -> tuple[list[Conversion], list[Any] | None]:
    """From a file's `keys` to the model's `names`, and the transforms that this took.

    A key that leads to none of the names gets a conversion that only renames it.
    """
    if not is_transformers_model(model):
        return [Conversion(key, inputs={key: key}) for key in keys], None
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import dot_natural_key, rename_source_key

    transforms = get_model_conversion_mapping(model)
    renamings, converters = _by_kind(transforms)
    known, prefix = dict.fromkeys(names, True), model.base_model_prefix
    conversions: dict[tuple[bool, str], Conversion] = {}
    for key in sorted(keys, key=dot_natural_key):  # expert 10 comes after expert 9
        target, pattern = rename_source_key(key, renamings, converters, prefix, known)
        if target not in known and key in known:
            target, pattern = key, None
        if pattern is None or target not in known:
            conversions[False, key] = Conversion(target, inputs={key: key})
        else:
            converter = _converter_for(key, renamings, converters)
            conversions.setdefault((True, target), Conversion(target, converter, model)).inputs[key] = pattern
    return list(conversions.values()), [transform for transform in transforms if transform.was_used()]


def saving_conversions(model: Any, names: Iterable[str], transforms: Sequence[Any] | None) -> list[Conversion]:
    """From the model's `names` to a file's keys: the way back through a load's `transforms`, or the usual format."""
    if not is_transformers_model(model):
        return [Conversion(name, inputs={name: name}) for name in names]
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import PrefixChange, apply_converters, apply_renamings, dot_natural_key

    if transforms is None:
        transforms = getattr(model, "_weight_conversions", None)  # left by from_pretrained
    if transforms is None:
        transforms = [
            t for t in get_model_conversion_mapping(model, add_legacy=False) if not isinstance(t, PrefixChange)
        ]
    renamings, converters = _by_kind([transform.reverse_transform() for transform in reversed(transforms)])

    def rename(name: str) -> str:
        return apply_renamings(name, renamings)

    conversions: dict[str, Conversion] = {}
    for name in sorted(names, key=dot_natural_key):
        target, pattern = apply_converters(name, converters)
        if pattern is None:
            conversions[name] = Conversion(rename(name), inputs={name: name})
        else:
            converter = _converter_for(name, [], converters)
            conversions.setdefault(target, Conversion(target, converter, model, rename)).inputs[name] = pattern
    return list(conversions.values())


def _by_kind(transforms: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    from transformers.core_model_loading import WeightConverter

    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    return [transform for transform in transforms if transform not in converters], converters


def _converter_for(name: str, renamings: list[Any], converters: list[Any]) -> Any:
    from transformers.core_model_loading import apply_renamings

    name = apply_renamings(name, renamings)
    return next(converter for converter in converters if converter.rename_source_key(name)[1] is not None)


def adopt_generation_config(model: Any, files: Tensors) -> None:
    """Take the stop tokens and sampling settings that come with the weights, unless the user has set others."""
    if not (is_transformers_model(model) and model.can_generate()):
        return
    kind = type(model.generation_config)
    try:
        default = kind.from_model_config(model.config)
    except NotImplementedError:  # a diffusion model's takes nothing from the model's config
        default = kind()
    if model.generation_config != default:
        return
    if (content := files.companion("generation_config.json")) is not None:
        try:
            model.generation_config = kind.from_dict(content)
        except (TypeError, ValueError) as error:
            raise ModelError(
                f"The generation_config.json of {files.path} is not valid: {error}. Fix or delete it."
            ) from error
