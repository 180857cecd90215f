"""A transformers model on meta, from whatever holds its config."""

import warnings
from typing import Any

import torch
from torch import nn

from shardwise.comm.world import choose_device
from shardwise.errors import ModelError
from shardwise.loading.finding import find_model
from shardwise.loading.opening import Name, open_weights
from shardwise.loading.stored import open_stored
from shardwise.loading.trained import TrainedWeights
from shardwise.materialize.conversion import adopt_generation_config
from shardwise.models import ModelSource
from shardwise.models.classes import build_on_meta, model_classes
from shardwise.storage import Tensors


def build_model(name: Name | ModelSource, dtype: torch.dtype | None) -> nn.Module:
    """In evaluation mode. With no `dtype` it has the stored one, or the one that a checkpoint was trained in.

    For an adapter it is the plain model that `open_weights` merges the adapter into.
    """
    source = find_model(name)
    if source.kind == "list":
        source.config()
    with open_stored(source) as files:
        if isinstance(files, TrainedWeights):
            files.match(None)
            dtype = dtype or files.dtype
        elif files.is_quantized:
            dtype = dtype or activation_dtype(choose_device())
        config = source.config()
        model = _build(config, dtype or _stored_dtype(config, files), source)
        adopt_generation_config(model, files)
        if model.can_generate() and files.companion("generation_config.json") is None:  # as older models do
            model.generation_config = type(model.generation_config).from_model_config(source.config_content())
    return model.eval()


def activation_dtype(device: torch.device) -> torch.dtype | None:
    """Of a quantized model. None: the model's own."""
    return torch.float32 if device.type == "cpu" else None


def _build(config: Any, dtype: torch.dtype, source: ModelSource) -> Any:
    """Where the config leaves the class open, the weights decide. So they do whether the head is tied."""
    classes, failures = model_classes(config, source.name), []
    for cls in classes:
        model = build_on_meta(cls, config, dtype, source.name)
        try:
            if len(classes) > 1 or model.get_expanded_tied_weights_keys(all_submodels=True):
                with warnings.catch_warnings(action="ignore"):
                    open_weights(model, source).close()
            return model
        except ModelError as error:
            failures.append(error)
    raise failures[0]


def _stored_dtype(config: Any, files: Tensors) -> torch.dtype:
    dtypes = (config.dtype, *(spec.dtype for spec in files.specs.values()))
    usable = (each for each in dtypes if isinstance(each, torch.dtype) and each.is_floating_point and each.itemsize > 1)
    return next(usable, torch.float32)
