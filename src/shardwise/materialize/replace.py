"""Giving a model's own tensor objects real data."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import nn

from shardwise.errors import UsageError
from shardwise.layout import Box, Piece
from shardwise.materialize.model_tensors import model_tensors
from shardwise.materialize.recording.replay import unobserved
from shardwise.materialize.recording.watch import unwatch
from shardwise.materialize.spread import spread_of
from shardwise.torch_internals import can_assign_data, make_subclass, swap_contents

if TYPE_CHECKING:
    from shardwise.materialize.source import Source


def replace_data(param: torch.Tensor, data: torch.Tensor, reshape: bool = False) -> None:
    """Make this very object hold `data`, so that its class, attributes, hooks and everything that refers to it stay."""
    unwatch(param)
    if (spread := spread_of(param)) is not None:
        spread.release()
    with unobserved():
        if param.shape != data.shape and not reshape:
            raise UsageError(f"A tensor of shape {tuple(param.shape)} cannot hold data of shape {tuple(data.shape)}.")
        if param.is_leaf and (param.shape, param.dtype, param.device) != (data.shape, data.dtype, data.device):
            param.grad = None
        same_kind = param.is_inference() == data.is_inference()  # an inference tensor has no version counter to keep
        if param.is_leaf and same_kind and can_assign_data(param, data):
            param.data = data
            return
        # `torch.utils.swap_tensors` would also swap the attributes, and refuses while a view or a weak reference lives.
        holder = make_subclass(torch.Tensor, data, param.requires_grad and param.is_leaf)
        swap_contents(param, holder)
        # The object still has its hooks, but autograd learns of them only when they are assigned.
        for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
            if (hooks := getattr(param, name)) is not None:
                setattr(param, name, hooks)


def materialize_buffers(
    model: nn.Module, source: Source, device: torch.device | str, dtypes: Mapping[str, torch.dtype] | None = None
) -> None:
    """Give every buffer, and every plain tensor attribute that is on meta, its value on `device`.

    Those that `dtypes` names get that dtype, and the others keep theirs.
    """
    buffers = {id(buffer) for buffer in model.buffers()}
    with unobserved():
        for slot in model_tensors(model):
            tensor, name = slot.tensor, slot.names[0]
            if slot.is_parameter or not (id(tensor) in buffers or tensor.is_meta):
                continue
            dtype = (dtypes or {}).get(name, tensor.dtype)
            if source.provides(name):
                value, whole = torch.empty(tensor.shape, dtype=dtype, device=device), Box.whole(tensor.shape)
                source.fill(name, [Piece(whole, whole)], value)
            else:
                value = tensor.to(device, dtype)
            if value is not tensor:
                replace_data(tensor, value)
