"""Turns what one rank holds into the tensors of its file, and into the manifest."""

import functools
import json
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any, NamedTuple

import torch

from shardwise.checkpoint.contents import Key, RankState, RunState, StoredSpec
from shardwise.checkpoint.native.manifest import Manifest, ManifestEntry, box_name, rank_file_name
from shardwise.checkpoint.native.rankfile import CHUNK_BYTES, FileRecord, write_rank_file
from shardwise.checkpoint.native.rankobject import upload_rank_file
from shardwise.checkpoint.native.values import ValueEncoder, tensor_of
from shardwise.errors import CheckpointError
from shardwise.layout import Layout
from shardwise.storage import TensorSpec
from shardwise.storage.location import Location
from shardwise.storage.remote import RemotePath
from shardwise.storage.safetensors import _CODES

_WHAT = dict.fromkeys(("scalars", "common_state"), "the optimizer's state")
_WHAT |= {"groups": "the optimizer's groups", "scheduler": "the scheduler's state"}


class Shard(NamedTuple):
    """What a rank holds of a logical tensor. `values` has the layout's shard shape."""

    layout: Layout
    values: torch.Tensor


def own_boxes(shards: Mapping[Key, Shard], rank: int) -> dict[str, torch.Tensor]:
    """Views of what a rank writes: neither padding nor a replica."""
    pieces_of = functools.cache(lambda layout: [(p, p.local.shape) for p in layout.pieces(rank) if p.primary])
    return {
        box_name(key, piece.logical): values if values.shape == shape else values[piece.local.slices]
        for key, (layout, values) in shards.items()
        for piece, shape in pieces_of(layout)
    }


def entries_of(shards: Mapping[Key, Shard]) -> dict[Key, ManifestEntry]:
    for key, shard in shards.items():
        if shard.values.dtype not in _CODES or shard.values.layout != torch.strided:
            raise CheckpointError(
                f"Cannot save {key}: safetensors has no {shard.values.dtype} tensors of layout {shard.values.layout}. "
                "Keep it as a dense tensor of another dtype."
            )
    return {
        key: ManifestEntry(StoredSpec(layout.shape, values.dtype), layout) for key, (layout, values) in shards.items()
    }


def encode_run(run: RunState) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """The manifest's `run`, and its attachments, which go into the first file."""
    content = {field.name: getattr(run, field.name) for field in fields(run) if field.name != "ranks"}
    content["groups"] = [vars(group) for group in run.groups]
    content["adapters"] = {name: vars(adapter) for name, adapter in run.adapters.items()}
    if run.huggingface is not None:
        content["huggingface"] = vars(run.huggingface) | {"export": [vars(step) for step in run.huggingface.export]}
    encoder = ValueEncoder("run")
    return {name: encoder.encode(value, _WHAT.get(name, name)) for name, value in content.items()}, encoder.attachments


def encode_rank_state(rank: int, state: RankState) -> dict[str, torch.Tensor]:
    encoder = ValueEncoder(f"rank/{rank}")
    content = {name: encoder.encode(value, name) for name, value in vars(state).items()}
    return {f"rank/{rank}": tensor_of(json.dumps(content, separators=(",", ":")).encode()), **encoder.attachments}


def specs_of(tensors: Mapping[str, torch.Tensor]) -> dict[str, TensorSpec]:
    return {name: TensorSpec.of(tensor) for name, tensor in tensors.items()}


def write_tensors(
    folder: Location, rank: int, save_id: str, tensors: Mapping[str, torch.Tensor], chunk_bytes: int = CHUNK_BYTES
) -> FileRecord:
    return write_file(folder / rank_file_name(rank, save_id), specs_of(tensors), tensors.__getitem__, chunk_bytes)


def write_file(
    path: Location,
    specs: Mapping[str, TensorSpec],
    fetch: Callable[[str], torch.Tensor],
    chunk_bytes: int = CHUNK_BYTES,
) -> FileRecord:
    if isinstance(path, RemotePath):
        return upload_rank_file(path, specs, fetch, chunk_bytes)
    return write_rank_file(path, specs, fetch, chunk_bytes)


def draft_manifest(
    save_id: str,
    tensors: dict[Key, ManifestEntry],
    run: dict[str, Any],
    *,
    data_size: int = 1,
    tensor_size: int = 1,
    rank_states: int = 0,
    latest: bool = True,
    chunk_bytes: int = CHUNK_BYTES,
) -> Manifest:
    """All but the files' records and the time, which are known last."""
    return Manifest(save_id, 0, latest, data_size, tensor_size, chunk_bytes, rank_states, [], tensors, run)
