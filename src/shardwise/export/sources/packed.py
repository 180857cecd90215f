"""A quantized model: one whose weights are packed already, or stored weights that are packed as they are read."""

import copy
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.export.model import ExportedModel, LazyTensor
from shardwise.formats import Format, Packed
from shardwise.materialize import Source
from shardwise.materialize.conversion import is_transformers_model
from shardwise.materialize.model_tensors import model_tensors
from shardwise.nn.quantized_weight import QuantizedWeight
from shardwise.quant.folder import PackedSpec
from shardwise.quant.targets import Target
from shardwise.quant.window import Window
from shardwise.storage import TensorSpec


def from_packed(model: nn.Module, dtype: torch.dtype | None = None) -> ExportedModel:
    """A model that was widened from `dtype` gets that back, in each tensor that loses nothing by it."""
    tensors = {}
    for held in model_tensors(model):
        if isinstance(weight := held.tensor, QuantizedWeight):
            packed = weight.matrix.packed
            entry = PackedSpec(packed.format, packed.shape, weight.transposed, weight.matrix.experts)
            tensors[held.names[0]] = LazyTensor(entry, partial(Packed.map, packed, Tensor.cpu))
        elif held.saved_names:
            spec = TensorSpec(tuple(weight.shape), _narrowest(weight, dtype))
            tensors[held.saved_names[0]] = LazyTensor(spec, partial(weight.detach().to, "cpu", spec.dtype))
    return ExportedModel(tensors, model, partial(_write_configs, model, dtype))


def from_weights(model: nn.Module, source: Source, formats: Mapping[Target, Format]) -> ExportedModel:
    """Rounds plainly. `model` may be on meta. Tied tensors come once, under their first name."""
    targets, tensors = {target.name: target for target in formats}, {}
    for held in model_tensors(model):
        name = held.names[0]
        if (target := targets.get(name)) is not None:
            entry = target.spec(formats[target])
            tensors[name] = LazyTensor(entry, partial(_rounded, source, Window.of(target, entry.format)))
        elif held.saved_names and (dtype := source.stored_dtype(name)) is not None:
            spec = TensorSpec(tuple(held.tensor.shape), dtype)
            tensors[held.saved_names[0]] = LazyTensor(spec, partial(source.read, name, *spec))
    return ExportedModel(tensors, model, partial(_write_configs, model, None))


def _rounded(source: Source, window: Window) -> Packed:
    if (stored := source.packed(window.target.name)) is not None:
        return stored[0]
    window.quantize_from(source, out := Packed.empty(window.format, *window.shape))
    return out


def _narrowest(tensor: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    if dtype is None or not tensor.is_floating_point():
        return tensor.dtype
    pieces = tensor.detach().flatten().split(1 << 20)
    return dtype if all(torch.equal(piece.to(dtype).to(piece.dtype), piece) for piece in pieces) else tensor.dtype


def _write_configs(model: Any, dtype: torch.dtype | None, folder: Path) -> None:
    if is_transformers_model(model):
        config = copy.deepcopy(model.config)
        config.architectures, config.dtype = [type(model).__name__], dtype or model.dtype
        config.to_json_file(folder / "config.json")
        if model.can_generate():
            model.generation_config.to_json_file(folder / "generation_config.json")
