"""Safetensors as transformers reads them: one file, or several with an index."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise.export.model import ExportedModel, LazyTensor, Step
from shardwise.storage import SafetensorsWriter, TensorSpec
from shardwise.storage.folder import SAFETENSORS, SAFETENSORS_INDEX

MAX_SHARD_BYTES = 5_000_000_000


class TensorGroup(NamedTuple):
    """Tensors that are made together, and go into one file."""

    specs: dict[str, TensorSpec]
    make: Callable[[], dict[str, Tensor]]

    @staticmethod
    def of(key: str, tensor: LazyTensor) -> TensorGroup:
        return TensorGroup({key: tensor.spec}, lambda: {key: tensor.make()})


def write_huggingface(model: ExportedModel, folder: Path, max_shard_bytes: int = MAX_SHARD_BYTES) -> list[TensorSpec]:
    with model.origin.unused_tensors() as (files, unused):
        groups = [_group_of(step, model) for step in model.steps]
        groups += [TensorGroup.of(key, LazyTensor.of(value)) for key, value in model.extra_state.items()]
        groups += [TensorGroup.of(key, LazyTensor(files.specs[key], partial(files.read, key))) for key in unused]
        shards, written, weight_map = _split(groups, max_shard_bytes), list[TensorSpec](), dict[str, str]()
        for number, shard in enumerate(shards, 1):
            name = SAFETENSORS if len(shards) == 1 else f"model-{number:05d}-of-{len(shards):05d}.safetensors"
            written += write_file(folder / name, shard)
            weight_map |= {key: name for group in shard for key in group.specs}
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(spec.nbytes for spec in written)}, "weight_map": weight_map}
        (folder / SAFETENSORS_INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n", encoding="utf-8")
    return written


def write_file(path: Path, groups: list[TensorGroup]) -> list[TensorSpec]:
    specs = {key: spec for group in groups for key, spec in group.specs.items()}
    with SafetensorsWriter(path, specs, {"format": "pt"}) as file:
        for group in groups:
            outputs = group.make()
            while outputs:
                file.write(*outputs.popitem())
    return list(specs.values())


def _group_of(step: Step, model: ExportedModel) -> TensorGroup:
    def on_meta(name: str) -> Tensor:
        shape, dtype = model.tensors[name].spec
        return torch.empty(shape, dtype=dtype, device="meta")

    def load(name: str) -> Tensor:
        return model.tensors[name].make().to(model.tensors[name].spec.dtype)

    return TensorGroup({key: TensorSpec.of(tensor) for key, tensor in step(on_meta).items()}, partial(step, load))


def _split(groups: Iterable[TensorGroup], max_bytes: int) -> list[list[TensorGroup]]:
    shards, size = [list[TensorGroup]()], 0
    for group in groups:
        nbytes = sum(spec.nbytes for spec in group.specs.values())
        if shards[-1] and size + nbytes > max_bytes:
            shards, size = [*shards, []], 0
        shards[-1].append(group)
        size += nbytes
    return shards
