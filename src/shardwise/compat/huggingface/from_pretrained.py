"""Makes `from_pretrained` at stage 3 load what it loads at the other stages.

There transformers has a loader of its own, which knows neither `ignore_mismatched_sizes` nor what stays in fp32.
"""

import copy
import dataclasses
import functools
from types import ModuleType
from typing import Any


def adjust(module: ModuleType) -> None:
    """Takes `transformers.modeling_utils`, freshly imported."""
    load = module._load_state_dict_into_zero3_model

    @functools.wraps(load)
    def load_what_fits(model: Any, state_dict: dict[str, Any], load_config: Any) -> tuple[list[str], set[str]]:
        from transformers.integrations.deepspeed import _apply_weight_conversions_to_state_dict

        _widen(model, load_config.dtype)
        groups = [copy.copy(state_dict)]
        if load_config.weight_mapping:  # only a converted tensor has the model's name and shape
            groups = _apply_weight_conversions_to_state_dict(model, groups[0], load_config.weight_mapping)
            model._weight_conversions = load_config.weight_mapping
        converted = dataclasses.replace(load_config, weight_mapping=None)
        shapes = {name: value.shape for name, value in model.state_dict().items() if hasattr(value, "shape")}
        errors, missing = [], set(model.state_dict())
        for group in groups:
            for key, complaint in _misfits(group, shapes, model.base_model_prefix).items():
                del group[key]
                errors += [] if load_config.ignore_mismatched_sizes else [complaint]
            more_errors, absent = load(model, group, converted)
            errors, missing = errors + more_errors, missing & absent
            del group  # before the next is converted
        return errors, missing

    module._load_state_dict_into_zero3_model = load_what_fits  # type: ignore[attr-defined]


def _misfits(tensors: dict[str, Any], shapes: dict[str, Any], prefix: str) -> dict[str, str]:
    """Every rank knows the shapes, so all find the same. Left to transformers, rank 0 would raise alone."""
    found = {}
    for key, tensor in tensors.items():
        wanted = shapes.get(f"{prefix}.{key}", shapes.get(key))
        if wanted is not None and tensor.shape != wanted and (tensor.shape, wanted) != ((1,), ()):
            found[key] = f"size mismatch for {key}: the file has {tuple(tensor.shape)}, the model {tuple(wanted)}."
    return found


def _widen(model: Any, dtype: Any) -> None:
    import torch

    from shardwise.materialize.precision import kept_in_float32
    from shardwise.materialize.spread import spread_of
    from shardwise.materialize.twin import named_tensors

    kept = kept_in_float32(model, dtype)
    for name, tensor in named_tensors(model):
        if name in kept and tensor.dtype == dtype:
            if (spread := spread_of(tensor)) is not None:
                spread.cast(torch.float32)
            else:
                tensor.data = tensor.data.float()
