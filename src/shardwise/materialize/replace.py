"""Giving a model's own tensor objects real data."""

import torch

from shardwise.errors import UsageError
from shardwise.materialize.recording.replay import unobserved
from shardwise.materialize.recording.watch import unwatch
from shardwise.materialize.spread import spread_of
from shardwise.torch_internals import can_assign_data, make_subclass, refill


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
        refill(param, make_subclass(torch.Tensor, data, param.requires_grad and param.is_leaf))
