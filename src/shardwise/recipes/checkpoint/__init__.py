"""Work on a checkpoint in one process, with no model code and with a few tensors in memory.

Each function returns what its command prints with `--json`.
"""

from __future__ import annotations

import math
import os
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from shardwise.checkpoint.contents import Checkpoint, Key
from shardwise.checkpoint.deepspeed import DeepSpeedCheckpoint, write_universal
from shardwise.checkpoint.deepspeed.to_universal import is_unpublished
from shardwise.checkpoint.folder import as_folder, as_tag, list_tags, logger
from shardwise.checkpoint.native.publication import is_unfinished
from shardwise.checkpoint.native.rewrite import write_checkpoint
from shardwise.checkpoint.native.values import dtype_name
from shardwise.checkpoint.opening import open_checkpoint
from shardwise.checkpoint.ownership import run_in, run_of
from shardwise.errors import CheckpointError, ConfigError, ModelError
from shardwise.export.origin import Origin
from shardwise.export.sources.checkpoint import export_checkpoint, export_saved_adapters, is_of_peft, warn_of_unrounded
from shardwise.export.sources.from_config import describe_from_config, find_config
from shardwise.export.sources.saved_adapters import saved_adapters
from shardwise.export.writers.huggingface import check_dtype
from shardwise.layout import Box, Shape
from shardwise.models import Companions
from shardwise.models.source import AdapterFiles
from shardwise.storage.destination import Destination

PathLike = str | os.PathLike[str]
Advance = Callable[[int], None]
# Begins a stage of work with a name and a number of bytes, and returns what to call as they are done.
BeginStage = Callable[[str, int], Advance]


def quietly(name: str, total: int) -> Advance:
    return lambda count: None


def inspect(folder: PathLike, tag: str | None = None) -> dict[str, Any]:
    """What a checkpoint holds. No tensor is read."""
    with open_checkpoint(folder, tag) as checkpoint:
        run, tensors = checkpoint.run, _list_tensors(checkpoint)
        architectures = run.huggingface and run.huggingface.config.get("architectures")
        return identify(checkpoint) | {
            "samples": run.global_samples,
            "skipped_steps": run.skipped_steps,
            **{key: getattr(run, key) for key in ("data_size", "tensor_size", "stage", "precision", "optimizer")},
            "architecture": architectures[0] if architectures else None,
            "parameters": sum(math.prod(tensor["shape"]) for tensor in tensors if tensor["kind"] == "weight"),
            "bytes": _bytes_of(checkpoint),
            "groups": [{"weights": len(group.members), "options": _as_json(group.options)} for group in run.groups],
            "scheduler": None if run.scheduler is None else _as_json(run.scheduler_class or "saved"),
            "loss_scale": run.loss_scale["scale"] if run.loss_scale else None,
            "client_state": [str(key) for key in run.client_state],
            "excluded": run.excluded,
            "other_tags": [name for name in list_tags(checkpoint.path.parent) if name != checkpoint.path.name],
            "tensors": tensors,
        }


def verify(folder: PathLike, tag: str | None = None, stage: BeginStage = quietly) -> dict[str, Any]:
    """Raises `CheckpointError`, naming the file, unless every byte is as it was written."""
    with open_checkpoint(folder, tag) as checkpoint:
        return identify(checkpoint) | {"bytes": _verify(checkpoint, stage)}


def export(
    folder: PathLike,
    out: PathLike,
    dtype: torch.dtype | str | None = None,
    config: PathLike | None = None,
    tag: str | None = None,
    stage: BeginStage = quietly,
    *,
    overwrite: bool = False,
    adapter: AdapterFiles | None = None,
    companions: Companions | None = None,
    view: Callable[[Checkpoint], Checkpoint] = lambda checkpoint: checkpoint,
) -> dict[str, Any]:
    """Writes the weights as a Hugging Face folder, or a PEFT model's adapters as PEFT's.

    `config` is a config.json or an adapter_config.json, or its folder. `adapter` and `companions` are what else the
    caller knows of the run, and `view` is how it reads the weights.
    """
    cast, destination = as_dtype(dtype), export_destination(out, overwrite)
    with view(open_checkpoint(folder, tag)) as checkpoint:
        run, config_file = checkpoint.run, find_config(checkpoint, config)
        beside = None if config_file is None else Companions(str(config_file.parent), (config_file.parent,))
        if beside is not None and os.path.isdir(out) and beside.folders[0].samefile(destination.folder):
            destination.vouched = ["config.json", "generation_config.json"]
        found = (each for each in (beside, companions) if each is not None and each.has_tokenizer)
        companions = next(found, None) or Origin(run.origin).companions() or beside
        if is_of_peft(checkpoint):
            adapters, bits = saved_adapters(checkpoint, config, adapter), adapter.base_bits if adapter else None
            _verify_unchecked(checkpoint, stage)
            specs = export_saved_adapters(checkpoint, adapters, destination, cast, companions, stage, bits)
        elif run.excluded:
            raise CheckpointError(
                f"{checkpoint.path} was saved without {len(run.excluded)} frozen weight(s), such as {run.excluded[0]}, "
                "so it is no whole model. Load it into an engine that has them, and call engine.export."
            )
        else:
            description = describe_from_config(checkpoint, config_file)
            _verify_unchecked(checkpoint, stage)
            specs = export_checkpoint(checkpoint, description, destination, cast, companions, stage)
        written = {"tensors": len(specs), "bytes": sum(spec.nbytes for spec in specs.values())}
        return identify(checkpoint) | {"out": str(destination.folder), "adapter": is_of_peft(checkpoint)} | written


def as_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    cast = vars(torch).get(dtype, dtype) if isinstance(dtype, str) else dtype
    check_dtype(cast)
    return cast


def export_destination(out: PathLike, overwrite: bool) -> Destination:
    """A finished export is nobody's to replace, and a killed one is anybody's."""
    destination = Destination(_target(out), None, overwrite, "--overwrite")
    destination.check()
    return destination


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
    target = _target(out)
    with open_checkpoint(folder, tag) as checkpoint:
        to = to or ("shardwise" if isinstance(checkpoint, DeepSpeedCheckpoint) else "deepspeed")
        name = as_tag(Path(os.path.abspath(checkpoint.path)).name)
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
        _verify_unchecked(checkpoint, stage)
        if to == "deepspeed":
            warn_of_unrounded(checkpoint)
        write = write_checkpoint if to == "shardwise" else write_universal
        written = write(_Counted(checkpoint, stage("Converting", _bytes_of(checkpoint))), target, name)
        return identify(checkpoint) | {"out": str(written), "to": to, "bytes": _bytes_of(checkpoint)}


def _check_conversion(checkpoint: Checkpoint, root: Path, tag: str) -> None:
    """What a killed conversion left is in nobody's way."""
    folder = root / tag
    if os.path.lexists(folder) and not _is_empty_folder(folder):
        is_source = os.path.isdir(folder) and folder.samefile(checkpoint.path)
        if is_source or not (is_unfinished(root, tag) or is_unpublished(folder)):
            raise ConfigError(f"{folder} exists, and converting would replace it. Choose another --out.")
    for name, manifest in list_tags(root).items():
        if manifest is not None and run_in(root / name, manifest) != checkpoint.run.run_id:
            raise ConfigError(
                f"{root / name} is of another run, which would resume from this one. Choose another --out."
            )


class _Counted(Checkpoint):
    """Tells of each read, which is how far a writer has come."""

    def __init__(self, source: Checkpoint, advance: Advance) -> None:
        self._source, self._advance = source, advance
        self.path, self.format, self.tensors, self.run = source.path, source.format, source.tensors, source.run

    def read_box(self, key: Key, shape: Shape, box: Box, out: torch.Tensor) -> None:
        self._source.read_box(key, shape, box, out)
        self._advance(out.nbytes)

    def verify(self, progress: Callable[[int, int], None] | None = None) -> None:
        self._source.verify(progress)

    def close(self) -> None:
        self._source.close()


def identify(checkpoint: Checkpoint) -> dict[str, Any]:
    return {"path": str(checkpoint.path), "format": checkpoint.format, "step": checkpoint.run.global_steps}


def _bytes_of(checkpoint: Checkpoint) -> int:
    return sum(stored.nbytes for stored in checkpoint.tensors.values())


def _list_tensors(checkpoint: Checkpoint) -> list[dict[str, Any]]:
    states, sizes, aliases, frozen = (
        defaultdict(list),
        defaultdict[str, int](int),
        defaultdict(list),
        set(checkpoint.run.frozen),
    )
    for key, stored in checkpoint.tensors.items():
        sizes[key.name] += stored.nbytes
        if key.kind == "state":
            states[key.name].append(key.state)
    for alias, name in checkpoint.run.ties.items():
        aliases[name].append(alias)
    return [
        {"name": key.name, "kind": key.kind, "shape": list(stored.shape), "dtype": dtype_name(stored.dtype)}
        | {
            "bytes": sizes[key.name],
            "states": states[key.name],
            "tied": aliases[key.name],
            "frozen": key.name in frozen,
        }
        for key, stored in checkpoint.tensors.items()
        if key.kind != "state"
    ]


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return _as_json(value.item())
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, int | str) else str(value)


def _verify(checkpoint: Checkpoint, stage: BeginStage) -> int:
    advance, checked = None, 0

    def progress(done: int, total: int) -> None:
        nonlocal advance, checked
        advance = advance or stage("Verifying", total)
        advance(done - checked)
        checked = done

    checkpoint.verify(progress)
    return checked


def _verify_unchecked(checkpoint: Checkpoint, stage: BeginStage) -> None:
    """Our reader checks what it reads. DeepSpeed's checksums span whole records, so they take a pass of their own."""
    if isinstance(checkpoint, DeepSpeedCheckpoint):
        _verify(checkpoint, stage)


def _target(out: PathLike) -> Path:
    target = as_folder(out)
    if os.path.lexists(target) and not os.path.isdir(target):
        raise ConfigError(f"{target} is not a folder. Choose another --out.")
    return target


def _is_empty_folder(path: Path) -> bool:
    return os.path.isdir(path) and os.access(path, os.R_OK) and not os.listdir(path)
