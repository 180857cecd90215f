"""`checkpoint convert`: DeepSpeed's checkpoint to ours, or ours to DeepSpeed's universal format."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from shardwise.checkpoint.contents import Checkpoint, CheckpointView, Key
from shardwise.checkpoint.deepspeed import DeepSpeedCheckpoint, write_universal
from shardwise.checkpoint.deepspeed.to_universal import is_unpublished
from shardwise.checkpoint.folder import as_folder, as_tag, list_tags, logger, names_in
from shardwise.checkpoint.native.publication import is_unfinished
from shardwise.checkpoint.native.rewrite import write_checkpoint
from shardwise.checkpoint.opening import open_checkpoint
from shardwise.checkpoint.ownership import run_in, run_of
from shardwise.errors import CheckpointError, ConfigError, ModelError
from shardwise.export.model import BeginStage
from shardwise.export.sources.from_config import describe_from_config, find_config
from shardwise.layout import Box, Shape
from shardwise.recipes.checkpoint.inspecting import (
    PathLike,
    as_out,
    bytes_in,
    identify,
    quietly,
    verify_unchecked,
)
from shardwise.storage.location import Location, is_folder, is_taken
from shardwise.storage.remote import RemotePath


def convert(
    folder: PathLike,
    out: PathLike,
    to: str | None = None,
    config: PathLike | None = None,
    tag: str | None = None,
    stage: BeginStage = quietly,
) -> dict[str, Any]:
    """Writes it under `out` in the format `to`: "shardwise", "deepspeed" (universal), or by default the other one."""
    if to not in (None, "shardwise", "deepspeed"):
        raise ConfigError(f"Cannot convert to {to!r}. The formats are 'shardwise' and 'deepspeed'.")
    target = as_out(out)
    with open_checkpoint(folder, tag) as checkpoint:
        to = to or ("shardwise" if isinstance(checkpoint, DeepSpeedCheckpoint) else "deepspeed")
        if to == "deepspeed" and isinstance(target, RemotePath):
            raise ConfigError(f"DeepSpeed cannot load from {target}. Give a local --out, or --to shardwise.")
        path = checkpoint.path
        name = as_tag((path if isinstance(path, RemotePath) else Path(os.path.abspath(path))).name)
        checkpoint.run.run_id = run_of(checkpoint)
        _check_conversion(checkpoint, target, name)
        if checkpoint.run.unread_optimizer:
            logger.warning("Only the weights are converted. %s", checkpoint.run.unread_optimizer)
        try:
            checkpoint.run.huggingface = describe_from_config(checkpoint, find_config(checkpoint, config)).model
        except (CheckpointError, ModelError) as error:
            if config is not None:
                raise
            logger.warning("Converting without the model's config. %s", error)
        verify_unchecked(checkpoint, stage)
        if to == "deepspeed":
            checkpoint.warn_of_unrounded()
        counted = _Counted(checkpoint, stage("Converting", bytes_in(checkpoint)))
        if to == "shardwise":
            written = write_checkpoint(counted, target, name)
        else:
            written = write_universal(counted, as_folder(target), name)
        return identify(checkpoint) | {"out": str(written), "to": to, "bytes": bytes_in(checkpoint)}


def _check_conversion(checkpoint: Checkpoint, root: Location, tag: str) -> None:
    """What a killed conversion left is in nobody's way."""
    folder = root / tag
    if isinstance(folder, RemotePath):
        in_the_way = bool(names_in(folder)) and (folder == checkpoint.path or not is_unfinished(root, tag))
    else:
        is_empty = is_folder(folder) and os.access(folder, os.R_OK) and not os.listdir(folder)
        is_source = is_folder(folder) and isinstance(checkpoint.path, Path) and folder.samefile(checkpoint.path)
        in_the_way = (
            is_taken(folder)
            and not is_empty
            and (is_source or not (is_unfinished(root, tag) or is_unpublished(folder)))
        )
    if in_the_way:
        raise ConfigError(f"{folder} exists, and converting would replace it. Choose another --out.")
    for name, manifest in list_tags(root).items():
        if manifest is not None and run_in(root / name, manifest) != checkpoint.run.run_id:
            raise ConfigError(
                f"{root / name} is of another run, which would resume from this one. Choose another --out."
            )


class _Counted(CheckpointView):
    """Tells of each read, which is how far a writer has come."""

    def __init__(self, source: Checkpoint, advance: Callable[[int], None]) -> None:
        super().__init__(source)
        self._advance = advance

    def read_box(self, key: Key, shape: Shape, box: Box, out: torch.Tensor) -> None:
        self.source.read_box(key, shape, box, out)
        self._advance(out.nbytes)
