"""Writing a model as a Hugging Face folder, one tensor at a time."""

from __future__ import annotations

import copy
import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from shardwise.checkpoint.state_dict import StateDict, as_stored, read_state_dict
from shardwise.errors import ConfigError, ModelError
from shardwise.export.model import FetchQueue
from shardwise.export.publishing import Folder, as_destination, publishing
from shardwise.layout import Shape
from shardwise.materialize import Source
from shardwise.materialize.conversion import is_transformers_model, saving_conversions
from shardwise.materialize.precision import kept_in_float32
from shardwise.models import Companions
from shardwise.parallel.tensor_parallel import is_split
from shardwise.storage import SafetensorsWriter, TensorSpec
from shardwise.storage.destination import Destination
from shardwise.storage.durable import writing
from shardwise.storage.folder import SAFETENSORS, SAFETENSORS_INDEX

MAX_SHARD_BYTES = 5_000_000_000


class Batch(NamedTuple):
    """Tensors that are made together, and go into one file."""

    specs: dict[str, TensorSpec]
    make: Callable[[], dict[str, torch.Tensor]]


@dataclass
class _Shard:
    batches: list[Batch] = field(default_factory=list)
    specs: dict[str, TensorSpec] = field(default_factory=dict)
    nbytes: int = 0


def export_model(
    model: nn.Module,
    folder: Folder,
    fetch: Callable[[str], torch.Tensor],
    *,
    writer: bool,
    dtype: torch.dtype | None = None,
    max_shard_bytes: int = MAX_SHARD_BYTES,
    source: Source | None = None,
    shapes: Mapping[int, Shape] | None = None,
    companions: Companions | None = None,
    also: Iterable[Batch] = (),
) -> None:
    """Write safetensors and, for a transformers model, its configs. An earlier export stays until this one is whole.

    `fetch(name)` gives a whole tensor and is collective. Every rank calls it with the same names in the same order,
    even after the `writer` rank has failed; that rank alone raises, at the end. `shapes` has, by id, the logical shapes
    of parameters that show only a rank's part. `also` has further tensors, under their keys in the files.
    """
    check_dtype(dtype)
    if max_shard_bytes < 1:
        raise ConfigError(f"max_shard_bytes must be positive, not {max_shard_bytes}.")
    state = read_state_dict(model)
    computed, extra = as_stored(state.computed), as_stored(state.extra)
    _check_computed(model, computed)
    specs = saved_tensors(model, state, dtype, shapes)
    conversions = saving_conversions(model, specs, source.transforms if source else None)
    order = [name for conversion in conversions for name in conversion.inputs if name in state.held]
    queue = FetchQueue((state.held[name].names[0] for name in order), fetch)

    def load(name: str) -> torch.Tensor:
        return (computed[name] if name in computed else queue.fetch(state.held[name].names[0])).to(specs[name].dtype)

    batches = [Batch(each.output_specs(specs), partial(each.run, load)) for each in conversions]
    with queue:
        if writer:
            batches += [batch_of(extra), *also]
            write_folder(
                as_destination(folder), batches, partial(write_configs, model, dtype), companions, max_shard_bytes
            )


def write_configs(model: nn.Module, dtype: torch.dtype | None, folder: Path) -> None:
    if is_transformers_model(model):
        _write_configs(model, folder, _main_dtype(model, dtype))


def check_dtype(dtype: torch.dtype | None) -> None:
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ConfigError(f"An export needs a floating dtype such as torch.bfloat16, not {dtype!r}.")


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
    for key, slot in state.held.items():
        keys[slot].append(key)
    specs: dict[str, TensorSpec] = {}
    for slot, names in keys.items():
        own, shape = slot.tensor.dtype, (shapes or {}).get(id(slot.tensor)) or slot.tensor.shape
        casts = slot.is_parameter and own.is_floating_point and slot.names[0] not in kept
        spec = TensorSpec(tuple(shape), dtype if dtype is not None and casts else own)
        specs |= dict.fromkeys([name for name in names if name not in restored] or names[:1], spec)
    weights = {name for name, _ in model.named_parameters(remove_duplicate=False)} - kept
    for key, value in as_stored(state.computed).items():
        casts = key in weights and value.is_floating_point()
        specs[key] = TensorSpec(tuple(value.shape), dtype if dtype is not None and casts else value.dtype)
    return {name: spec for name, spec in specs.items() if name not in dropped}


def batch_of(tensors: Mapping[str, torch.Tensor]) -> Batch:
    return Batch({key: TensorSpec(tuple(t.shape), t.dtype) for key, t in tensors.items()}, partial(dict, tensors))


def _check_computed(model: nn.Module, computed: Mapping[str, torch.Tensor]) -> None:
    for key, value in computed.items():
        if value.is_meta or is_split(model):
            raise ModelError(
                f"A hook of the model's state_dict() computes {key}, and would not see whole weights in a merge or "
                "under tensor parallelism. Remove the hook, or export without those."
            )


def _main_dtype(model: nn.Module, dtype: torch.dtype | None) -> torch.dtype:
    counts: Counter[torch.dtype] = Counter()
    for parameter in model.parameters():
        if parameter.dtype.is_floating_point:
            counts[parameter.dtype] += math.prod(parameter.shape)
    return dtype or max(counts, key=counts.__getitem__, default=torch.float32)


def _plan(batches: list[Batch], max_bytes: int) -> list[_Shard]:
    shards = [_Shard()]
    for batch in batches:
        nbytes = sum(spec.nbytes for spec in batch.specs.values())
        if shards[-1].specs and shards[-1].nbytes + nbytes > max_bytes:
            shards.append(_Shard())
        shards[-1].batches.append(batch)
        shards[-1].specs |= batch.specs
        shards[-1].nbytes += nbytes
    return shards


def write_folder(
    destination: Destination,
    batches: list[Batch],
    write_configs: Callable[[Path], None],
    companions: Companions | None = None,
    max_shard_bytes: int = MAX_SHARD_BYTES,
) -> None:
    """Makes the batches in order. `write_configs` gets the folder in which the small files wait with the weights."""
    shards = _plan([batch for batch in batches if batch.specs], max_shard_bytes)
    files = dict(zip(_file_names(len(shards)), shards, strict=True))
    with publishing(destination, companions) as staging:
        with writing(destination.folder):
            write_configs(staging)
            if len(files) > 1:
                _write_index(staging / SAFETENSORS_INDEX, files)
            destination.check(staging)  # before the slow part
        for name, shard in files.items():
            write_file(staging / name, shard.batches)


def write_file(path: Path, batches: list[Batch]) -> None:
    specs = {name: spec for batch in batches for name, spec in batch.specs.items()}
    with SafetensorsWriter(path, specs, {"format": "pt"}) as file:
        for batch in batches:
            outputs = batch.make()
            while outputs:
                file.write(*outputs.popitem())


def _file_names(count: int) -> Iterator[str]:
    if count == 1:
        return iter([SAFETENSORS])
    return (f"model-{index:05d}-of-{count:05d}.safetensors" for index in range(1, count + 1))


def _write_index(path: Path, files: dict[str, _Shard]) -> None:
    weight_map = {name: file for file, shard in files.items() for name in shard.specs}
    index = {"metadata": {"total_size": sum(shard.nbytes for shard in files.values())}, "weight_map": weight_map}
    path.write_text(json.dumps(index, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def _write_configs(model: Any, folder: Path, dtype: torch.dtype) -> None:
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
