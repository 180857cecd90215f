"""`checkpoint inspect` and `verify`, and what the other two commands share with them."""

import math
import os
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from shardwise.checkpoint.contents import Checkpoint
from shardwise.checkpoint.deepspeed import DeepSpeedCheckpoint
from shardwise.checkpoint.folder import list_tags
from shardwise.checkpoint.native.values import dtype_name
from shardwise.checkpoint.opening import open_checkpoint
from shardwise.errors import ConfigError
from shardwise.export.model import BeginStage
from shardwise.storage.location import Location, as_location, is_folder, is_taken

PathLike = str | os.PathLike[str]


def quietly(name: str, total: int) -> Callable[[int], None]:
    return lambda count: None


def inspect(folder: PathLike, tag: str | None = None) -> dict[str, Any]:
    """What a checkpoint holds. No tensor is read."""
    with open_checkpoint(folder, tag) as checkpoint:
        run, tensors = checkpoint.run, _list_tensors(checkpoint)
        architectures = run.huggingface and run.huggingface.config.get("architectures")
        return identify(checkpoint) | {
            "samples": run.global_samples,
            "skipped_steps": run.skipped_steps,
            **{key: getattr(run, key) for key in ("data_size", "tensor_size", "sequence_size", "expert_size")},
            **{key: getattr(run, key) for key in ("stage", "precision", "optimizer")},
            "architecture": architectures[0] if architectures else None,
            "parameters": sum(math.prod(tensor["shape"]) for tensor in tensors if tensor["kind"] == "weight"),
            "bytes": bytes_in(checkpoint),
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


def identify(checkpoint: Checkpoint) -> dict[str, Any]:
    return {"path": str(checkpoint.path), "format": checkpoint.format, "step": checkpoint.run.global_steps}


def bytes_in(checkpoint: Checkpoint) -> int:
    return sum(stored.nbytes for stored in checkpoint.tensors.values())


def _list_tensors(checkpoint: Checkpoint) -> list[dict[str, Any]]:
    states, sizes, aliases = defaultdict(list), defaultdict[str, int](int), defaultdict(list)
    frozen = set(checkpoint.run.frozen)
    for key, stored in checkpoint.tensors.items():
        sizes[key.name] += stored.nbytes
        if key.kind == "state":
            states[key.name].append(key.state)
    for alias, name in checkpoint.run.ties.items():
        aliases[name].append(alias)
    return [
        {"name": key.name, "kind": key.kind, "shape": list(stored.shape), "dtype": dtype_name(stored.dtype)}
        | {"bytes": sizes[key.name], "states": states[key.name], "tied": aliases[key.name]}
        | {"frozen": key.name in frozen}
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


def verify_unchecked(checkpoint: Checkpoint, stage: BeginStage) -> None:
    """Our reader checks what it reads. DeepSpeed's checksums span whole records, so they take a pass of their own."""
    if isinstance(checkpoint, DeepSpeedCheckpoint):
        _verify(checkpoint, stage)


def as_out(out: PathLike) -> Location:
    target = as_location(out)
    if is_taken(target) and not is_folder(target):
        raise ConfigError(f"{target} is not a folder. Choose another --out.")
    return target
