"""A module, with a way to fetch its whole tensors: the model, its adapters, or the two merged."""

import copy
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardwise.checkpoint.state_dict import StateDict, as_stored, read_state_dict
from shardwise.errors import ModelError
from shardwise.export.model import ExportedModel, Fetch, FetchQueue, LazyTensor, check_dtype, main_dtype
from shardwise.export.origin import Origin
from shardwise.export.sources.adapters import from_adapters
from shardwise.layout import Shape
from shardwise.loading.adapters import is_adapted
from shardwise.loading.merging import Merged, has_adapter_layers
from shardwise.materialize.conversion import is_transformers_model, saving_conversions
from shardwise.materialize.precision import kept_in_float32
from shardwise.models import Companions
from shardwise.parallel.tensor_parallel import is_split
from shardwise.storage import TensorSpec


def from_module(
    model: nn.Module,
    fetch: Fetch,
    *,
    writer: bool = True,
    dtype: torch.dtype | None = None,
    merge: bool = False,
    transforms: Sequence[Any] | None = None,
    shapes: Mapping[int, Shape] | None = None,
    trained: Collection[str] = (),
    origin: Origin | None = None,
    companions: Companions | None = None,
) -> ExportedModel:
    """`fetch` may be collective: every rank calls it with the same names in the same order.

    `transforms` are those that the weights were loaded with. `shapes` has, by id, the logical shapes of parameters that
    show only a rank's part. `trained` names weights that training has moved, even if they are frozen now.
    """
    check_dtype(dtype)
    origin = origin or Origin()
    if writer and companions is None:
        companions = origin.companions(model)
    if merge:
        merged = Merged(model, fetch, shapes, compute=writer)
        exported = _from_state_dict(merged.model, merged.fetch, dtype, transforms, None)
    elif is_adapted(model):
        exported = from_adapters(model, fetch, dtype, shapes, origin.name, trained)
    elif is_transformers_model(model) and has_adapter_layers(model):
        raise ModelError(
            f"Only a part of this {type(model).__name__} is a PEFT model, so neither PEFT nor transformers could load "
            "it. Pass merge=True, or give the whole model to get_peft_model."
        )
    else:
        exported = _from_state_dict(model, fetch, dtype, transforms, shapes)
    exported.origin, exported.companions = origin, companions
    return exported


def _from_state_dict(
    model: nn.Module,
    fetch: Fetch,
    dtype: torch.dtype | None,
    transforms: Sequence[Any] | None,
    shapes: Mapping[int, Shape] | None,
) -> ExportedModel:
    state, queue = read_state_dict(model), FetchQueue(fetch)
    computed, extra = as_stored(state.computed), as_stored(state.extra)
    _check_computed(model, computed)
    specs = saved_tensors(model, state, dtype, shapes)
    conversions = saving_conversions(model, specs, transforms)
    tensors = {
        key: LazyTensor(specs[key], computed[key].detach if key in computed else queue.add(state.held[key].names[0]))
        for conversion in conversions
        for key in conversion.inputs
    }
    steps = [conversion.run for conversion in conversions]
    return ExportedModel(tensors, model, partial(write_configs, model, dtype), steps, extra, gathering=queue)


def saved_tensors(
    model: Any, state: StateDict, dtype: torch.dtype | None, shapes: Mapping[int, Shape] | None = None
) -> dict[str, TensorSpec]:
    """What goes into the files, by its key in the `state_dict()`, but for extra state."""
    restored: set[str] = set()  # by from_pretrained; `load_state_dict` wants every name of a tie
    dropped: set[str] = set()
    if is_transformers_model(model):
        restored = set(model.get_expanded_tied_weights_keys(all_submodels=True))
        dropped = set(model._keys_to_ignore_on_save or ())
    kept, keys = kept_in_float32(model, dtype), defaultdict(list)
    for key, held in state.held.items():
        keys[held].append(key)
    specs: dict[str, TensorSpec] = {}
    for held, names in keys.items():
        own, shape = held.tensor.dtype, (shapes or {}).get(id(held.tensor)) or held.tensor.shape
        casts = held.is_parameter and own.is_floating_point and held.names[0] not in kept
        spec = TensorSpec(tuple(shape), dtype if dtype is not None and casts else own)
        specs |= dict.fromkeys([name for name in names if name not in restored] or names[:1], spec)
    weights = {name for name, _ in model.named_parameters(remove_duplicate=False)} - kept
    for key, value in as_stored(state.computed).items():
        casts = key in weights and value.is_floating_point()
        specs[key] = TensorSpec(tuple(value.shape), dtype if dtype is not None and casts else value.dtype)
    return {name: spec for name, spec in specs.items() if name not in dropped}


def write_configs(model: Any, dtype: torch.dtype | None, folder: Path) -> None:
    if not is_transformers_model(model):
        return
    dtype = dtype or main_dtype(model.parameters())
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    for part in (config, *(getattr(config, key, None) for key in config.sub_configs)):
        if part is not None:
            part.dtype = dtype
    if model.is_remote_code():
        from transformers.dynamic_module_utils import custom_object_save

        custom_object_save(model, folder, config=config)
    try:
        config.save_pretrained(folder)
    except ValueError as error:
        raise ModelError(f"Transformers refuses to save the model's config: {error}") from error
    if model.can_generate():
        # Not `save_pretrained`, which refuses settings that many published models have and that load well.
        model.generation_config.to_json_file(folder / "generation_config.json", use_diff=True)


def _check_computed(model: nn.Module, computed: Mapping[str, torch.Tensor]) -> None:
    for key, value in computed.items():
        if value.is_meta or is_split(model):
            raise ModelError(
                f"A hook of the model's state_dict() computes {key}, and would not see whole weights in a merge or "
                "under tensor parallelism. Remove the hook, or export without those."
            )
