"""Writing a model as a Hugging Face folder, one tensor at a time."""

from __future__ import annotations

import copy
import json
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from shardwise.checkpoint.staging import ADAPTER_CONFIG, FetchQueue, staging_in
from shardwise.errors import ConfigError, ModelError
from shardwise.layout import Shape
from shardwise.materialize import Source
from shardwise.materialize.conversion import is_transformers_model, saving_conversions
from shardwise.materialize.slots import slots_of
from shardwise.storage import SafetensorsWriter, TensorSpec
from shardwise.storage.durable import sync
from shardwise.storage.folder import SAFETENSORS, SAFETENSORS_INDEX
from shardwise.storage.safetensors import writing

MAX_SHARD_BYTES = 5_000_000_000
_WEIGHT_FILE = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors")
WEIGHT_FILES = (SAFETENSORS_INDEX, SAFETENSORS, "model-?????-of-?????.safetensors")
_QUANTIZED_FILES = ("quantized_config.json", "quantized.safetensors")  # readers would prefer them to a newer export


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
    folder: str | os.PathLike[str],
    fetch: Callable[[str], torch.Tensor],
    *,
    writer: bool,
    dtype: torch.dtype | None = None,
    max_shard_bytes: int = MAX_SHARD_BYTES,
    source: Source | None = None,
    shapes: Mapping[int, Shape] | None = None,
) -> None:
    """Write safetensors and, for a transformers model, its configs. An earlier export stays until this one is whole.

    `fetch(name)` gives a whole tensor and is collective. Every rank calls it with the same names in the same order,
    even after the `writer` rank has failed; that rank alone raises, at the end. `shapes` has, by id, the logical shapes
    of parameters that show only a rank's part.
    """
    check_dtype(dtype)
    if max_shard_bytes < 1:
        raise ConfigError(f"max_shard_bytes must be positive, not {max_shard_bytes}.")
    specs, first_names = _saved_tensors(model, dtype, shapes)
    conversions = saving_conversions(model, specs, source.transforms if source else None)
    queue = FetchQueue((first_names[name] for conversion in conversions for name in conversion.inputs), fetch)

    def load(name: str) -> torch.Tensor:
        return queue.fetch(first_names[name]).to(specs[name].dtype)

    batches = [Batch(each.output_specs(specs), partial(each.run, load)) for each in conversions]
    with queue:
        if writer:
            write_folder(Path(folder), batches, partial(write_configs, model, dtype), max_shard_bytes)


def write_configs(model: nn.Module, dtype: torch.dtype | None, folder: Path) -> None:
    if is_transformers_model(model):
        _write_configs(model, folder, _main_dtype(model, dtype))


def refuse_adapter_folder(folder: Path) -> None:
    if os.path.exists(folder / ADAPTER_CONFIG):
        raise ConfigError(
            f"{folder / ADAPTER_CONFIG} exists, and transformers would load that adapter on top of a model beside it. "
            "Export the model into another folder."
        )


def check_dtype(dtype: torch.dtype | None) -> None:
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ConfigError(f"An export needs a floating dtype such as torch.bfloat16, not {dtype!r}.")


def _saved_tensors(
    model: Any, dtype: torch.dtype | None, shapes: Mapping[int, Shape] | None = None
) -> tuple[dict[str, TensorSpec], dict[str, str]]:
    """What goes into the files, and for each name the first name of its tensor."""
    restored: set[str] = set()  # by from_pretrained; `load_state_dict` wants every name of a tie
    dropped: set[str] = set()
    if is_transformers_model(model):
        restored = set(model.get_expanded_tied_weights_keys(all_submodels=True))
        dropped = set(model._keys_to_ignore_on_save or ())
    specs, first_names = {}, {}
    for slot in slots_of(model):
        for name in [name for name in slot.saved_names if name not in restored] or slot.saved_names[:1]:
            if name not in dropped:
                own = slot.tensor.dtype
                cast = dtype if dtype is not None and slot.is_parameter and own.is_floating_point else own
                shape = (shapes or {}).get(id(slot.tensor), slot.tensor.shape)
                specs[name], first_names[name] = TensorSpec(tuple(shape), cast), slot.saved_names[0]
    return specs, first_names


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
    folder: Path, batches: list[Batch], write_configs: Callable[[Path], None], max_shard_bytes: int = MAX_SHARD_BYTES
) -> None:
    """Makes the batches in order. `write_configs` gets the folder in which the small files wait with the weights."""
    refuse_adapter_folder(folder)
    shards = _plan(batches, max_shard_bytes)
    files = dict(zip(_file_names(len(shards)), shards, strict=True))
    with staging_in(folder) as staging:
        with writing(folder):
            write_configs(staging)
            if len(files) > 1:
                _write_index(staging / SAFETENSORS_INDEX, files)
        for name, shard in files.items():
            with SafetensorsWriter(staging / name, shard.specs, {"format": "pt"}) as file:
                for batch in shard.batches:
                    outputs = batch.make()
                    while outputs:
                        file.write(*outputs.popitem())
        with writing(folder):
            _publish(staging, folder)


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


def _publish(staging: Path, folder: Path) -> None:
    """Only renames are left. The file that readers start from goes first and comes last, so none sees a mixture."""
    new = sorted(staging.iterdir(), key=lambda path: path.name in (SAFETENSORS, SAFETENSORS_INDEX))
    names = {path.name for path in new}
    for path in new:
        sync(path)
    stale = [path.name for path in folder.iterdir() if _WEIGHT_FILE.fullmatch(path.name) and path.name not in names]
    if "config.json" in names and "generation_config.json" not in names:
        stale.append("generation_config.json")
    for name in (SAFETENSORS_INDEX, *_QUANTIZED_FILES, *stale):
        (folder / name).unlink(missing_ok=True)
    for path in new:
        path.replace(folder / path.name)
    sync(folder)
