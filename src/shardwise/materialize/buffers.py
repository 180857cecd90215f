"""Gives a model's buffers their place on this rank."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from shardwise.comm import Mesh
from shardwise.materialize.precision import cast_dtypes, own_wide_buffers
from shardwise.materialize.replace import materialize_buffers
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
