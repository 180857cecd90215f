"""What `engine.export` gathers, and which writer it goes to."""

from __future__ import annotations

import os
from pathlib import Path

import torch
from torch import nn

from shardwise.checkpoint.exporting import export_folder
from shardwise.materialize import Source
from shardwise.train.moq import MoQ
from shardwise.train.moq.export import QuantizedExport
from shardwise.train.sharding import Sharding
from shardwise.train.whole import assemble_logical, read_weight


def export(
    model: nn.Module,
    sharding: Sharding,
    moq: MoQ | None,
    source: Source,
    folder: str | os.PathLike[str],
    dtype: torch.dtype | None,
    merge: bool,
) -> None:
    """Collective."""
    quantized = None if moq is None else QuantizedExport(moq, sharding)
    if quantized is not None and quantized.packed and not merge:  # with `merge`, the other writer says what is wrong
        quantized.write(model, Path(folder), dtype)
        return
    slots = {name: sharding.slots.get(id(param)) for name, param in model.named_parameters("", True, False)}

    def fetch(name: str) -> torch.Tensor:
        if (slot := slots.get(name)) is None:
            return model.get_buffer(name).cpu()
        is_blended = quantized is not None and quantized.has_begun
        return (assemble_logical(sharding, slot, slot.working) if is_blended else read_weight(sharding, slot)).cpu()

    writer, shapes = sharding.mesh.rank == 0, {key: slot.plain_shape for key, slot in sharding.slots.items()}
    export_folder(model, folder, fetch, writer=writer, dtype=dtype, source=source, merge=merge, shapes=shapes)
