"""From `weights=` or `checkpoint=` to the values of a model's tensors."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardwise.errors import ConfigError, ModelError
from shardwise.loading.adapters import is_adapted, with_layers_of
from shardwise.loading.derived import AdaptedWeights, GrownWeights, MergedWeights, RoundedWeights
from shardwise.loading.file_list import FileList, read_file_list
from shardwise.loading.finding import find_model
from shardwise.loading.megatron.files import MegatronFiles, saved_by_megatron
from shardwise.loading.megatron.ranks import VERSION_KEY
from shardwise.loading.stored import WholeFiles, decoded, quantization_of
from shardwise.loading.trained import TrainedWeights
from shardwise.materialize.adapters import unwrapped
from shardwise.materialize.conversion import is_transformers_model
from shardwise.materialize.mismatch import forget_quantization
from shardwise.materialize.pretrained import PretrainedTensors
from shardwise.materialize.recording.replay import unobserved
from shardwise.materialize.source import Source, source_of
from shardwise.models.classes import build_on_meta
from shardwise.models.source import Adapter, ModelSource
from shardwise.policy import Policy
from shardwise.quant.folder import QuantizedFolder
from shardwise.storage import Tensors, WeightFiles
from shardwise.storage.statefile import StateFile

Weights = Source
Name = str | os.PathLike[str]


def open_source(
    model: nn.Module, weights: Name | ModelSource | None, seed: int, *, policy: Policy | None = None
) -> Weights:
    """For training. Checks that every tensor of the model, still as it was built, can be given its right value.

    With no `weights`, meta tensors get the model's own initialization.
    `policy` knows other names that the files may have for a weight. With None it is the model's registered one.
    """
    if not isinstance(weights, str | os.PathLike | ModelSource | None):
        raise ConfigError(f"weights= takes a hub id or a folder, not a {type(weights).__name__}.")
    if weights is None:
        return source_of(model, None, seed, policy)
    with unobserved():
        source = find_model(_at_adapters_revision(weights, model))
        files = (
            decoded(WeightFiles(source.path), source) if source.kind == "file" else _open(model, source, None, policy)
        )
    return _told_of(source_of(model, files, seed, policy), source, model)


def open_weights(
    model: nn.Module,
    checkpoint: Name | ModelSource | Mapping[str, Any] | None,
    *,
    base_dir: Name | None = None,
    policy: Policy | None = None,
) -> Weights:
    """For inference. Checks that every weight of the model has its value or will get it. Reads none yet."""
    if not isinstance(checkpoint, str | os.PathLike | ModelSource | Mapping | None):
        raise ConfigError(
            "checkpoint= takes a hub id, a folder, a file, or DeepSpeed's checkpoint JSON as a dictionary, "
            f"not a {type(checkpoint).__name__}."
        )
    if not isinstance(base_dir, str | os.PathLike | None):
        raise ConfigError(f"base_dir= takes the name of a folder, not a {type(base_dir).__name__}.")
    source, files = None, None
    with unobserved():
        if isinstance(checkpoint, Mapping):
            files = _open_list(model, read_file_list(checkpoint, base_dir), policy)
        else:
            source = (
                None if checkpoint is None else find_model(_at_adapters_revision(checkpoint, model), companions=False)
            )
            if base_dir and (source is None or source.kind != "list"):
                raise ConfigError(
                    "base_dir is where the files of a checkpoint JSON lie, and checkpoint= is none. Leave it out."
                )
            files = None if source is None else _open(model, source, base_dir, policy)
    weights = source_of(model, files, 0, policy, inference=True)
    return weights if source is None else _told_of(weights, source, model)


def _open(model: nn.Module, source: ModelSource, base_dir: Name | None, policy: Policy | None) -> Tensors:
    if source.new_ids:
        before = replace(source, new_ids=range(0))
        own = build_on_meta(type(unwrapped(model)), before.config(), torch.float32, source.name)
        return GrownWeights(own, _open(own, before, None, policy), source.new_ids)
    if source.rounded_to is not None and source.kind != "quantized":
        return RoundedWeights(model, _open(model, replace(source, rounded_to=None), None, policy), source.rounded_to)
    if (adapter := source.adapter) is not None:
        if is_adapted(model) and not adapter.merged:
            return AdaptedWeights(model, _open_base(model, adapter, policy), adapter)
        return _open_merged(model, adapter, policy)
    if source.kind == "list":
        return decoded(_open_list(model, read_file_list(source.path, base_dir), policy), source)
    if source.kind == "file":
        return decoded(_open_list(model, FileList(source.path, [source.path], megatron=False), policy), source)
    if source.kind == "quantized":
        return QuantizedFolder(source.path).verified()
    if source.kind == "pretrained":
        return decoded(WeightFiles(source.path), source)
    if files := saved_by_megatron(source.path):
        return _open_list(model, FileList(files[0], files, megatron=True), policy)
    return _open_training(model, source.path)


def _open_base(model: nn.Module, adapter: Adapter, policy: Policy | None) -> Tensors:
    return _open(model, adapter.base, None, policy)


def _open_merged(model: nn.Module, adapter: Adapter, policy: Policy | None) -> Tensors:
    """PEFT merges in a model of our own, so the user's gets none of its layers."""
    if not is_transformers_model(plain := unwrapped(model)):
        raise ModelError(
            f"{adapter.path} is a PEFT adapter, and the {type(plain).__name__} is no model of transformers to merge it "
            "into. Give the model PEFT's layers; or give the base's weights, and then call load_adapter."
        )
    own = build_on_meta(type(plain), adapter.base.config(), torch.float32, adapter.base.name)
    # PEFT must see the true ties.
    PretrainedTensors(own, _open_base(own, adapter, policy), policy, inference=True).close()
    own = with_layers_of(adapter, own)
    return MergedWeights(own, AdaptedWeights(own, _open_base(own, adapter, policy), adapter))


def _open_list(model: nn.Module, listed: FileList, policy: Policy | None) -> Tensors:
    files = [StateFile(path) for path in listed.files]
    if listed.megatron or VERSION_KEY in files[0].entries:  # even one whole file has Megatron's order of rows
        return MegatronFiles(listed.path, files, listed.version, model, policy)
    return WholeFiles(listed.path, files)


def _open_training(model: nn.Module, folder: Path) -> Tensors:
    weights = TrainedWeights(folder)
    try:
        weights.match(model)
    except BaseException:
        weights.close()
        raise
    return weights


def _at_adapters_revision(name: Name | ModelSource, model: Any) -> Name | ModelSource:
    """A PEFT model's config may pin the base that `name` is."""
    for config in model.peft_config.values() if is_adapted(model) else ():
        if config.revision and config.base_model_name_or_path == name and not os.path.exists(str(name)):
            return f"{name}@{config.revision}"
    return name


def _told_of(weights: Weights, source: ModelSource, model: nn.Module) -> Weights:
    if quantization_of(source.base) is not None:
        forget_quantization(model)
    if source.adapter is not None and is_adapted(model) and not source.adapter.merged:
        source = source.adapter.base
    if source.kind not in ("file", "list"):
        weights.origin, weights.revision = source.repo or source.origin, source.revision
    return weights
