"""A transformers model on meta, from whatever holds its config."""

from __future__ import annotations

import os
import warnings
from typing import Any

import torch
from torch import nn

from shardwise.comm.world import choose_device
from shardwise.errors import ConfigError, ModelError
from shardwise.infer.weights.files import WholeFiles
from shardwise.infer.weights.locating import locate
from shardwise.infer.weights.opening import open_weights
from shardwise.infer.weights.training import TrainedWeights
from shardwise.materialize.building import adopt_generation_config, build_on_meta, model_classes, parse_config
from shardwise.quant.folder import QuantizedFolder
from shardwise.storage import Tensors, WeightFiles
from shardwise.storage.statefile import StateFile

_BUILD_IT = "Build the model yourself under OnDevice, and give this as checkpoint=."


def build_model(path_or_hub_id: str | os.PathLike[str], dtype: torch.dtype | None) -> nn.Module:
    """In evaluation mode. With no `dtype` it has the stored one, or the one that a checkpoint was trained in."""
    if not isinstance(path_or_hub_id, str | os.PathLike):
        raise ConfigError(f"A model is named by a hub id or a folder, not by a {type(path_or_hub_id).__name__}.")
    name, (kind, path) = os.fspath(path_or_hub_id), locate(path_or_hub_id)
    if kind == "list":
        raise ModelError(f"{path} lists a checkpoint's files, and does not say what the model is. {_BUILD_IT}")
    files: Tensors
    if kind == "file":
        files = WholeFiles(path, [StateFile(path)])
    elif kind == "quantized":
        files, dtype = QuantizedFolder(path), dtype or activation_dtype(choose_device())
    else:
        files = TrainedWeights(path) if kind == "training" else WeightFiles(path)
    with files:
        if isinstance(files, TrainedWeights):
            files.match(None)
            dtype = dtype or files.dtype
        if (content := files.companion("config.json")) is None:
            raise ModelError(f"{name} has no config.json, so it does not say what the model is. {_BUILD_IT}")
        if content.get("quantization_config"):
            raise ModelError(f"{name} was quantized by another library. Give the model's floating-point weights.")
        config = parse_config(content, name)
        config.name_or_path = name
        model = _build(config, dtype or _stored_dtype(config, files), name)
        adopt_generation_config(model, files)
        if model.can_generate() and files.companion("generation_config.json") is None:
            model.generation_config = type(model.generation_config).from_model_config(content)  # as older models do
    return model.eval()


def activation_dtype(device: torch.device) -> torch.dtype | None:
    """Of a quantized model. None: the model's own."""
    return torch.float32 if device.type == "cpu" else None


def _build(config: Any, dtype: torch.dtype, name: str) -> Any:
    """Where the config leaves the class open, the weights decide."""
    classes, failures = model_classes(config, name), []
    for cls in classes:
        model = build_on_meta(cls, config, dtype, name)
        try:
            if len(classes) > 1:
                with warnings.catch_warnings(action="ignore"):
                    open_weights(model, name).close()
            return model
        except ModelError as error:
            failures.append(error)
    raise failures[0]


def _stored_dtype(config: Any, files: Tensors) -> torch.dtype:
    dtypes = (config.dtype, *(spec.dtype for spec in files.specs.values()))
    usable = (each for each in dtypes if isinstance(each, torch.dtype) and each.is_floating_point and each.itemsize > 1)
    return next(usable, torch.float32)
