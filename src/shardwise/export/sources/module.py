"""What `engine.export` writes for each kind of model: the model, its adapters, or the two merged."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping

import torch
from torch import nn

from shardwise.errors import ModelError
from shardwise.export.origin import Origin
from shardwise.export.publishing import Folder
from shardwise.export.sources.adapters import export_adapters, is_adapted
from shardwise.export.writers.huggingface import export_model
from shardwise.layout import Shape
from shardwise.loading.merging import Merged, has_adapter_layers
from shardwise.materialize import Source
from shardwise.materialize.conversion import is_transformers_model


def export_folder(
    model: nn.Module,
    folder: Folder,
    fetch: Callable[[str], torch.Tensor],
    *,
    writer: bool,
    dtype: torch.dtype | None = None,
    source: Source | None = None,
    shapes: Mapping[int, Shape] | None = None,
    merge: bool = False,
    origin: Origin | None = None,
    trained: Collection[str] = (),
) -> None:
    """Called like `export_model`. An adapter's base model is the origin, or else the one in the model's config."""
    origin = origin or (Origin() if source is None else Origin.of(source))
    companions = origin.companions(model) if writer else None
    if merge:
        merged = Merged(model, fetch, shapes, compute=writer)
        model, fetch, shapes = merged.model, merged.fetch, None
    elif is_adapted(model):
        export_adapters(
            model,
            folder,
            fetch,
            writer=writer,
            dtype=dtype,
            shapes=shapes,
            base=origin.name,
            companions=companions,
            trained=trained,
        )
        return
    elif is_transformers_model(model) and has_adapter_layers(model):
        raise ModelError(
            f"Only a part of this {type(model).__name__} is a PEFT model, so neither PEFT nor transformers could load "
            "it. Pass merge=True, or give the whole model to get_peft_model."
        )
    with (origin if writer else Origin()).unused_tensors() as unused:
        export_model(
            model,
            folder,
            fetch,
            writer=writer,
            dtype=dtype,
            source=source,
            shapes=shapes,
            companions=companions,
            also=unused,
        )
