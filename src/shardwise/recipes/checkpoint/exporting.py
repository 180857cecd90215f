"""`checkpoint export`: a checkpoint as a model or an adapter, or any adapter merged into its base."""

from contextlib import ExitStack, closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from shardwise.checkpoint.contents import Checkpoint
from shardwise.checkpoint.folder import as_folder
from shardwise.checkpoint.native.rewrite import write_checkpoint
from shardwise.checkpoint.opening import candidates, checkpoints_in, open_checkpoint
from shardwise.errors import CheckpointError, ConfigError, ModelError
from shardwise.export.model import BeginStage, ExportedModel, check_dtype
from shardwise.export.origin import Origin
from shardwise.export.publishing import export_model
from shardwise.export.sources.checkpoint import from_checkpoint, from_saved_adapters, is_of_peft
from shardwise.export.sources.from_config import describe_from_config, find_config
from shardwise.export.sources.merged import from_adapter_files, from_peft_checkpoint
from shardwise.export.sources.saved_adapters import saved_adapters
from shardwise.loading import build_model, find_adapter, find_model, open_weights
from shardwise.loading.moq import as_computed
from shardwise.models import Companions
from shardwise.models.adapters import ADAPTER_CONFIG
from shardwise.recipes.checkpoint.inspecting import PathLike, as_out, identify, quietly, verify_unchecked
from shardwise.storage.destination import Destination
from shardwise.storage.location import Location, as_location
from shardwise.storage.remote import RemotePath


def export(
    folder: PathLike,
    out: PathLike,
    dtype: torch.dtype | str | None = None,
    config: PathLike | None = None,
    tag: str | None = None,
    merge: bool = False,
    overwrite: bool = False,
    stage: BeginStage = quietly,
) -> dict[str, Any]:
    """`config` is a config.json or an adapter_config.json, or its folder."""
    if merge and config is not None:
        raise ConfigError("--merge takes the configs of the adapter and of its base. Leave --config out.")
    check_dtype(cast := vars(torch).get(dtype, dtype) if isinstance(dtype, str) else dtype)
    # With no owner, a finished export is nobody's to replace, and a killed one is anybody's.
    destination = Destination(as_folder(as_out(out)), None, overwrite, "--overwrite")
    with ExitStack() as stack:
        if merge:
            destination.check()
            result, model = _merged(as_location(folder), tag, cast, stage, stack)
        else:
            checkpoint = stack.enter_context(open_checkpoint(folder, tag))
            destination.check()
            result, checkpoint = identify(checkpoint), as_computed(_adapter_on_disk(checkpoint, stack))
            model = _stored(stack.enter_context(checkpoint), config, destination, cast, stage)
        written = export_model(model, destination)
    size = {"tensors": len(written), "bytes": sum(spec.nbytes for spec in written)}
    return result | {"out": str(destination.folder), "adapter": bool(model.adapters)} | size


def _stored(
    checkpoint: Checkpoint,
    config: PathLike | None,
    destination: Destination,
    dtype: torch.dtype | None,
    stage: BeginStage,
) -> ExportedModel:
    run, adapter, recorded = checkpoint.run, None, None
    with suppress(ModelError):  # what `train` recorded of its command
        if isinstance(checkpoint.path, Path):
            adapter = find_adapter(checkpoint.path) if is_of_peft(checkpoint) else None
            recorded = find_model(checkpoint.path, weights=False).companions
    config_file = find_config(checkpoint, config)
    beside = None if config_file is None else Companions(str(config_file.parent), (config_file.parent,))
    if beside is not None and destination.folder.is_dir() and beside.folders[0].samefile(destination.folder):
        destination.vouched = ["config.json", "generation_config.json"]
    found = (each for each in (beside, recorded) if each is not None and each.has_tokenizer)
    companions = next(found, None) or Origin(run.origin).companions() or beside
    if is_of_peft(checkpoint):
        adapters = saved_adapters(checkpoint, config, adapter)
        verify_unchecked(checkpoint, stage)
        model = from_saved_adapters(checkpoint, adapters, dtype, stage)
    elif run.excluded:
        raise CheckpointError(
            f"{checkpoint.path} was saved without {len(run.excluded)} frozen weight(s), such as {run.excluded[0]}, "
            "so it is no whole model. Load it into an engine that has them, and call engine.export."
        )
    else:
        description = describe_from_config(checkpoint, config_file)
        verify_unchecked(checkpoint, stage)
        model = from_checkpoint(checkpoint, description, dtype, stage)
    model.companions, model.base_rounding = companions, adapter.base_rounding if adapter else None
    return model


def _adapter_on_disk(checkpoint: Checkpoint, stack: ExitStack) -> Checkpoint:
    """An adapter without its base is small, and finding that base starts from files. All else is read in place."""
    if isinstance(checkpoint.path, Path) or not (is_of_peft(checkpoint) and checkpoint.run.excluded):
        return checkpoint
    copy = write_checkpoint(checkpoint, stack.enter_context(TemporaryDirectory()), "adapter")
    return stack.enter_context(open_checkpoint(copy))


def _merged(
    name: Location, tag: str | None, dtype: torch.dtype | None, stage: BeginStage, stack: ExitStack
) -> tuple[dict[str, Any], ExportedModel]:
    """The files that the model is read from are open as long as `stack`."""
    result: dict[str, Any] = {"path": str(name), "format": "PEFT", "step": None}
    root = checkpoints_in(name)
    if (
        tag is not None
        or isinstance(root, RemotePath)
        or (root.is_dir() and not (root / ADAPTER_CONFIG).exists() and any(candidates(root, None)))
    ):
        checkpoint = stack.enter_context(open_checkpoint(root, tag))
        name, result = checkpoint.path, identify(checkpoint)
        if len(checkpoint.run.adapters) > 1:
            raise ConfigError(
                f"{name} holds several adapters: {', '.join(checkpoint.run.adapters)}. Export without --merge, "
                "and then merge one of the folders."
            )
        if checkpoint.run.base_config is not None and not checkpoint.run.excluded:
            return result, from_peft_checkpoint(checkpoint, dtype, stage)
        name = _adapter_on_disk(checkpoint, stack).path
    source = find_model(name) if isinstance(name, Path) else None
    if source is None or source.adapter is None:
        raise ConfigError(f"{result['path']} holds no adapter to merge. Leave --merge out.")
    model = build_model(source, dtype)
    return result, from_adapter_files(model, stack.enter_context(closing(open_weights(model, source))), source, stage)
