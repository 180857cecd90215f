"""Which kind of thing a user's name for a model or a checkpoint stands for."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Literal, NamedTuple

from shardwise.checkpoint.opening import candidates
from shardwise.errors import ModelError
from shardwise.quant.folder import MANIFEST, WEIGHTS, is_quantized_folder
from shardwise.storage import read_json, resolve_folder
from shardwise.storage.folder import find_weights
from shardwise.storage.hub import resolve_adapter_folder

_ADAPTER_CONFIG = "adapter_config.json"
_DEEPSPEED_LIST = "ds_inference_config.json"


class Found(NamedTuple):
    kind: Literal["pretrained", "file", "list", "training", "quantized"]  # "list" is DeepSpeed's checkpoint JSON
    path: Path


def locate(name: str | os.PathLike[str]) -> Found:
    """Downloads a hub model."""
    path = Path(os.path.expanduser(name))
    if os.path.isfile(path):
        if path.name.startswith(("adapter_model.", _ADAPTER_CONFIG)):
            _refuse_adapter(path.parent, str(name))
        if path.name in (MANIFEST, WEIGHTS):
            return Found("quantized", path.parent)
        if path.suffix.lower() != ".json":
            return Found("file", path)
        return Found("pretrained" if "weight_map" in read_json(path) else "list", path)
    if not os.path.isdir(path) and path.suffix.lower() in (".json", ".pt", ".bin", ".safetensors"):
        raise ModelError(f"There is no file {path}. Check the path.")
    try:
        folder = resolve_folder(name)
    except ModelError as error:
        if error.__cause__ is None:  # the hub has it, but without a model's weights
            _refuse_adapter(folder := resolve_folder(name, weights=False), str(name))
            if is_quantized_folder(folder):
                return Found("quantized", resolve_adapter_folder(name, [WEIGHTS]))
        raise
    return _in_folder(folder, str(name))


def _in_folder(folder: Path, name: str) -> Found:
    if is_quantized_folder(folder):
        if (weights := find_weights(folder)) is not None:
            raise ModelError(f"{name} holds both {WEIGHTS} and {weights.name}. Give the file that you mean.")
        return Found("quantized", folder)
    for place in (folder, folder / "model"):  # `shardwise train` writes model/ and checkpoints/
        _refuse_adapter(place, name if place is folder else str(Path(name, "model")))
        if (weights := find_weights(place)) is not None:
            return Found("pretrained", weights)
    if (folder / _DEEPSPEED_LIST).is_file():
        return Found("list", folder / _DEEPSPEED_LIST)
    for place in (folder, folder / "checkpoints"):
        if place.is_dir() and next(candidates(place, None), None) is not None:
            return Found("training", place)
    raise ModelError(
        f"{name} has no weights: no model.safetensors or pytorch_model.bin, no index of such files, and no finished "
        "checkpoint that `latest` could name. Give a model's folder, a checkpoint tag's folder, or a weights file."
    )


def _refuse_adapter(folder: Path, name: str) -> None:
    if (folder / _ADAPTER_CONFIG).is_file():
        base = read_json(folder / _ADAPTER_CONFIG).get("base_model_name_or_path")
        which = f", {base}," if base and isinstance(base, str) else ","
        remedy = f"Give init_inference its base model{which} and then call load_adapter({name!r})."
        if (weights := find_weights(folder)) is not None:
            remedy = f"Give {weights} for the base model, and then call load_adapter({name!r})."
        raise ModelError(f"{name} holds a PEFT adapter. {remedy}")
