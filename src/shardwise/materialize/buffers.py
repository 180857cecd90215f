"""Gives a model's buffers their place on this rank."""

from __future__ import annotations

import re

import torch
from torch import nn

from shardwise.comm import Mesh
from shardwise.materialize.replace import materialize_buffers, replace_data
from shardwise.materialize.source import Source

_ROTARY_TABLE = re.compile(r"(\b|_)(rope|rotary)(\b|_)|(\b|_)freqs?(_\w*)?$", re.IGNORECASE)


@torch.no_grad()
def place_buffers(model: nn.Module, source: Source, dtype: torch.dtype | None, mesh: Mesh) -> None:
    """Every rank starts with rank 0's buffers. Those of a model that is being cast go along, but for rotary tables."""
    materialize_buffers(model, source, mesh.device)
    for name, buffer in model.named_buffers():
        if dtype is not None and buffer.is_floating_point() and not _ROTARY_TABLE.search(name):
            replace_data(buffer, buffer.data.to(dtype))
        if mesh.world_size > 1:
            values = buffer.contiguous()
            mesh.broadcast(values, 0, f"the set-up of {name}")
            if values is not buffer:
                buffer.data = values
