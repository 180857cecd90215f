"""Gives a model's buffers their place on this rank."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from shardwise.comm import Mesh
from shardwise.materialize.model_tensors import model_tensors
from shardwise.materialize.precision import cast_dtypes, own_wide_buffers
from shardwise.materialize.recording.replay import unobserved
from shardwise.materialize.replace import replace_data
from shardwise.materialize.source import Source
from shardwise.torch_internals import forward_hooks, parameters_of


@torch.no_grad()
def place_buffers(model: nn.Module, source: Source, dtype: torch.dtype | None, mesh: Mesh) -> None:
    """Every rank starts with rank 0's buffers, in the dtypes that they have in a model that is cast to `dtype`."""
    materialize_buffers(model, source, mesh.device, cast_dtypes(model, dtype))
    if dtype is not None and dtype.itemsize == 2 and any(own_wide_buffers(model)):
        _narrow_inputs_of_layers(model)
    for name, buffer in model.named_buffers() if mesh.world_size > 1 else ():
        values = buffer.contiguous()
        mesh.broadcast(values, 0, f"the set-up of {name}")
        if values is not buffer:
            buffer.data = values


def materialize_buffers(
    model: nn.Module, source: Source, device: torch.device | str, dtypes: Mapping[str, torch.dtype] | None = None
) -> None:
    """Give every buffer, and every plain tensor attribute that is on meta, its value on `device`.

    Those that `dtypes` names get that dtype, and the others keep theirs.
    """
    buffers = {id(buffer) for buffer in model.buffers()}
    with unobserved():
        for entry in model_tensors(model):
            tensor, name = entry.tensor, entry.name
            if entry.is_parameter or not (id(tensor) in buffers or tensor.is_meta):
                continue
            dtype = (dtypes or {}).get(name, tensor.dtype)
            value = (
                source.read(name, tensor.shape, dtype, device) if source.provides(name) else tensor.to(device, dtype)
            )
            if value is not tensor:
                replace_data(tensor, value)


def _narrow_inputs_of_layers(model: nn.Module) -> None:
    """`x * self.scale` is as wide as the buffer, and torch's next layer would refuse it."""
    for module in model.modules():
        takes_floats = parameters_of(module) and not isinstance(module, nn.Embedding | nn.EmbeddingBag)
        is_torchs = str(getattr(module.forward, "__module__", "")).startswith("torch.nn.")
        if takes_floats and is_torchs and _narrow_inputs not in forward_hooks(module):
            module.register_forward_pre_hook(_narrow_inputs)


def _narrow_inputs(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    weight = next((param for param in parameters_of(module).values() if param is not None), None)
    if weight is None or weight.dtype not in (torch.bfloat16, torch.float16):
        return None
    wide = (torch.float32, torch.float64)
    return tuple(each.to(weight.dtype) if getattr(each, "dtype", None) in wide else each for each in args)
