"""Weights that a model ties and its files hold apart. As in transformers, the files are right."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shardwise.layout import Box, Shape
from shardwise.materialize.adapters import unwrapped
from shardwise.materialize.conversion import is_transformers_model
from shardwise.materialize.model_tensors import ModelTensor
from shardwise.materialize.spread import spread_of

_CHUNK = 1 << 20  # elements


def differ(first: str, second: str, shape: Shape, read_into: Callable[[str, Box, torch.Tensor], None]) -> bool:
    """Reads both whole, a few rows at a time: a fine-tune may have changed only the rows of some tokens."""
    whole = Box.whole(shape)
    rows = max(1, _CHUNK * shape[0] // max(whole.numel, 1)) if shape else 1
    boxes = [whole.along(0, at, min(at + rows, shape[0])) for at in range(0, shape[0], rows)] if shape else [whole]
    for box in boxes:
        ours, theirs = torch.empty(2, *box.shape, dtype=torch.float64, device="cpu")
        read_into(first, box, ours)
        read_into(second, box, theirs)
        if not ((ours == theirs) | (ours.isnan() & theirs.isnan())).all():
            return True
    return False


def untie(model: Any, slot: ModelTensor, name: str) -> nn.Parameter | None:
    """Gives `name` a parameter of its own. None where the tie is not one that transformers made from a config."""
    ties = model.get_expanded_tied_weights_keys(all_submodels=True) if is_transformers_model(model) else {}
    if name not in ties or not slot.is_parameter or spread_of(slot.tensor) is not None:
        return None
    owner, _, leaf = name.rpartition(".")
    own = nn.Parameter(torch.empty_like(slot.tensor), slot.tensor.requires_grad)
    setattr(unwrapped(model.get_submodule(owner)), leaf, own)
    parts = list(filter(is_transformers_model, model.modules()))
    if len(ties) == 1:  # other programs go by the config that we write, and would drop the head
        for part in parts:
            part.config.tie_word_embeddings = False
            part.all_tied_weights_keys = {}
    return own
