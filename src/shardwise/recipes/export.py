"""`checkpoint export`: a checkpoint as a model or an adapter, or any adapter merged into its base."""

from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

import torch

from shardwise.checkpoint.folder import as_folder
from shardwise.checkpoint.opening import candidates, checkpoints_in, open_checkpoint
from shardwise.errors import ConfigError, ModelError
from shardwise.export.origin import Origin
from shardwise.export.sources.checkpoint import is_of_peft
from shardwise.export.sources.merged import merge_checkpoint
from shardwise.export.writers.huggingface import export_model
from shardwise.layout import Box, Piece
from shardwise.loading import build_model, find_adapter, find_model, open_weights
from shardwise.loading.moq import as_computed
from shardwise.materialize.model_tensors import model_tensors
from shardwise.models.adapters import ADAPTER_CONFIG
from shardwise.recipes import checkpoint as offline
from shardwise.storage import WeightFiles
from shardwise.storage.destination import Destination


def export(
    folder: Path,
    out: Path,
    dtype: str | None = None,
    config: Path | None = None,
    tag: str | None = None,
    merge: bool = False,
    overwrite: bool = False,
    stage: offline.BeginStage = offline.quietly,
) -> dict[str, Any]:
    """Returns what the command prints with `--json`."""
    if merge:
        if config is not None:
            raise ConfigError("--merge takes the configs of the adapter and of its base. Leave --config out.")
        destination = offline.export_destination(out, overwrite)
        result = _merge(folder, tag, destination, offline.as_dtype(dtype), stage)
        with WeightFiles(destination.folder) as files:
            size = {"tensors": len(files.specs), "bytes": sum(spec.nbytes for spec in files.specs.values())}
        return result | {"out": str(destination.folder), "adapter": False} | size
    adapter = companions = None
    with open_checkpoint(folder, tag) as checkpoint, suppress(ModelError):  # what `train` recorded of its command
        adapter = find_adapter(checkpoint.path) if is_of_peft(checkpoint) else None
        companions = find_model(checkpoint.path, weights=False).companions
    options: dict[str, Any] = {"overwrite": overwrite, "adapter": adapter, "companions": companions}
    return offline.export(checkpoint.path, out, dtype, config, None, stage, view=as_computed, **options)


def _merge(
    name: Path, tag: str | None, destination: Destination, dtype: torch.dtype | None, stage: offline.BeginStage
) -> dict[str, Any]:
    result: dict[str, Any] = {"path": str(name), "format": "PEFT", "step": None}
    root = checkpoints_in(as_folder(name))
    if tag is not None or (root.is_dir() and not (root / ADAPTER_CONFIG).exists() and any(candidates(root, None))):
        with open_checkpoint(root, tag) as checkpoint:
            name, result = checkpoint.path, offline.identify(checkpoint)
            if len(checkpoint.run.adapters) > 1:
                raise ConfigError(
                    f"{name} holds several adapters: {', '.join(checkpoint.run.adapters)}. Export without --merge, "
                    "and then merge one of the folders."
                )
            if checkpoint.run.base_config is not None and not checkpoint.run.excluded:
                merge_checkpoint(checkpoint, destination, dtype, stage)
                return result
    source = find_model(name)
    if source.adapter is None:
        raise ConfigError(f"{name} holds no adapter to merge. Leave --merge out.")
    model = build_model(source, dtype)
    tensors = {slot.names[0]: slot.tensor for slot in model_tensors(model) if slot.saved_names}
    advance = stage("Merging", sum(tensor.nbytes for tensor in tensors.values()))

    def fetch(name: str) -> torch.Tensor:
        if not weights.provides(name):
            return tensors[name]
        tensor, whole = torch.empty_like(tensors[name], device="cpu"), Box.whole(tensors[name].shape)
        weights.fill(name, [Piece(whole, whole)], tensor)
        advance(tensor.nbytes)
        return tensor

    with closing(open_weights(model, source)) as weights, ExitStack() as stack:
        unused = stack.enter_context(Origin(source.adapter.base.origin, weights.unused).unused_tensors())
        export_model(model, destination, fetch, writer=True, source=weights, companions=source.companions, also=unused)
    return result
