"""What `engine.export` gathers, and which writer it goes to."""

import os
from pathlib import Path
from typing import Any

import torch

from shardwise.export.publishing import export_model
from shardwise.export.sources.module import from_module
from shardwise.loading.merging import has_adapter_layers
from shardwise.materialize import Source
from shardwise.storage.destination import Destination
from shardwise.train.checkpoint.history import History, measure_health
from shardwise.train.moq import MoQ
from shardwise.train.moq.export import QuantizedExport
from shardwise.train.zero.state import Zero
from shardwise.train.zero.whole import assemble_logical, read_weight


def export(
    model: torch.nn.Module,
    zero: Zero,
    history: History,
    moq: MoQ | None,
    source: Source,
    folder: str | os.PathLike[str],
    dtype: torch.dtype | None,
    merge: bool,
    overwrite: bool,
) -> None:
    """Collective."""
    destination = _destination(Path(folder), history, overwrite)
    destination.facts["health"] = measure_health(zero, history)._asdict()
    quantized = None if moq is None else QuantizedExport(moq, zero)
    # Without adapters, the other writer says what is wrong with `merge`.
    if quantized is not None and (quantized.has_begun if has_adapter_layers(model) else quantized.packed and not merge):
        quantized.write(model, destination, dtype, history.origin)
        return
    params = {name: zero.params.get(id(param)) for name, param in model.named_parameters("", True, False)}
    place = "cpu" if zero.mesh.rank == 0 else zero.mesh.device  # only the writer needs them on the host

    def fetch(name: str) -> torch.Tensor:
        if (sharded := params.get(name)) is None:
            return model.get_buffer(name).to(place)
        is_blended = quantized is not None and quantized.has_begun
        whole = assemble_logical(zero, sharded, sharded.working) if is_blended else read_weight(zero, sharded)
        return whole.to(place)

    writer, shapes = zero.mesh.rank == 0, {key: sharded.plain_shape for key, sharded in zero.params.items()}
    trained = {name for name, sharded in params.items() if sharded in history.updated}
    options: dict[str, Any] = {"transforms": source.transforms, "shapes": shapes, "trained": trained}
    exported = from_module(model, fetch, writer=writer, dtype=dtype, merge=merge, origin=history.origin, **options)
    export_model(exported, destination, writer=writer)


def _destination(folder: Path, history: History, overwrite: bool) -> Destination:
    """An engine that has resumed is still the run that it was before."""
    vouched = [path.name for path in history.state_dicts if path.parent == folder.resolve()]
    destination = Destination(folder, history.run_ids[-1], overwrite, vouched=vouched)
    if (record := destination.record()) is not None and record.owner in history.run_ids:
        destination.owner = record.owner
    return destination
