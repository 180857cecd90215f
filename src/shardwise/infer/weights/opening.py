"""From `checkpoint=` to the values of a model's tensors."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from shardwise.checkpoint.deepspeed.folders import find_tag_folder, is_deepspeed_checkpoint
from shardwise.checkpoint.folder import has_our_files
from shardwise.checkpoint.opening import candidates
from shardwise.errors import ConfigError
from shardwise.infer.weights.file_list import FileList, read_file_list
from shardwise.infer.weights.files import WholeFiles
from shardwise.infer.weights.locating import locate
from shardwise.infer.weights.megatron import MegatronFiles
from shardwise.infer.weights.megatron_ranks import VERSION_KEY
from shardwise.infer.weights.training import TrainedWeights
from shardwise.materialize.replay import unobserved
from shardwise.materialize.source import Source, source_of
from shardwise.policy import Policy
from shardwise.quant.folder import QuantizedFolder
from shardwise.storage import Tensors, WeightFiles
from shardwise.storage.statefile import StateFile
from shardwise.storage.torchfile import TorchFile

Weights = Source
Name = str | os.PathLike[str]


def open_weights(
    model: nn.Module,
    checkpoint: Name | Mapping[str, Any] | None,
    *,
    base_dir: Name | None = None,
    policy: Policy | None = None,
) -> Weights:
    """Checks that every weight of the model, still as it was built, has its value or will get it. Reads none yet."""
    if not isinstance(checkpoint, str | os.PathLike | Mapping | None):
        raise ConfigError(
            "checkpoint= takes a hub id, a folder, a file, or DeepSpeed's checkpoint JSON as a dictionary, "
            f"not a {type(checkpoint).__name__}."
        )
    if not isinstance(base_dir, str | os.PathLike | None):
        raise ConfigError(f"base_dir= takes the name of a folder, not a {type(base_dir).__name__}.")
    with unobserved():
        files = _open(model, checkpoint, base_dir, policy)
    return source_of(model, files, 0, policy, inference=True)


def _open(
    model: nn.Module, checkpoint: Name | Mapping[str, Any] | None, base_dir: Name | None, policy: Policy | None
) -> Tensors | None:
    if isinstance(checkpoint, Mapping):
        return _open_list(model, read_file_list(checkpoint, base_dir), policy)
    found = None if checkpoint is None else locate(checkpoint)
    if found is not None and found.kind == "list":
        return _open_list(model, read_file_list(found.path, base_dir), policy)
    if base_dir:
        raise ConfigError(
            "base_dir is where the files of a checkpoint JSON lie, and checkpoint= is none. Leave it out."
        )
    if found is None:
        return None
    if found.kind == "file":
        return _open_list(model, FileList(found.path, [found.path], megatron=False), policy)
    if found.kind == "quantized":
        return QuantizedFolder(found.path).verified()
    if found.kind == "pretrained":
        return WeightFiles(found.path)
    if files := _saved_by_megatron(found.path):
        return _open_list(model, FileList(files[0], files, megatron=True), policy)
    return _open_training(model, found.path)


def _open_list(model: nn.Module, listed: FileList, policy: Policy | None) -> Tensors:
    files = [StateFile(path) for path in listed.files]
    if listed.megatron or VERSION_KEY in files[0].entries:  # even one whole file has Megatron's order of rows
        return MegatronFiles(listed.path, files, listed.version, model, policy)
    return WholeFiles(listed.path, files)


def _saved_by_megatron(folder: Path) -> list[Path]:
    """The ranks' files, if this is a folder that Megatron had DeepSpeed save."""
    tag = next(candidates(folder, None)).tag
    if has_our_files(folder / (tag or "")) or not is_deepspeed_checkpoint(folder, tag):
        return []
    files = sorted(find_tag_folder(folder, tag).glob("mp_rank_*_model_states.pt"), key=lambda p: (len(p.name), p.name))
    content = TorchFile(files[0]).content if files else None
    return files if isinstance(content, dict) and VERSION_KEY in content else []


def _open_training(model: nn.Module, folder: Path) -> Tensors:
    weights = TrainedWeights(folder)
    try:
        weights.match(model)
    except BaseException:
        weights.close()
        raise
    return weights
