"""A PEFT adapter's folder, and the model that may lie beside it."""

import json
import os
from dataclasses import asdict
from pathlib import Path

import torch

from shardwise.errors import ModelError
from shardwise.models.hub import cached_commits
from shardwise.models.source import AdapterFiles, BaseRounding
from shardwise.storage import WeightFiles, read_json
from shardwise.storage.durable import writing
from shardwise.storage.folder import find_weights

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")  # best first
BASE_FORMAT = "base_quantization.json"  # a file of its own, as PEFT warns of any key in its config that it lacks
_ALIGNED = 0.3  # a cosine: rounding to 16 bits blurs a merged update, and any other change is all but orthogonal to it


def find_adapter_weights(folder: Path) -> Path | None:
    return next((folder / name for name in ADAPTER_WEIGHTS if (folder / name).is_file()), None)


def read_adapter_folder(folder: Path, name: str, weights: bool) -> AdapterFiles:
    options, path = read_json(folder / ADAPTER_CONFIG), find_adapter_weights(folder)
    if path is None and weights:
        raise ModelError(f"{name} has no {ADAPTER_WEIGHTS[0]}. Save or download the adapter again.")
    rounding = None
    if (folder / BASE_FORMAT).is_file():
        bits = (record := read_json(folder / BASE_FORMAT)).get("bits")
        if type(bits) is not int or not 2 <= bits <= 8:
            raise ModelError(f'{folder / BASE_FORMAT} has "bits": {bits!r}. Set it to the --base-bits of the run.')
        rounding = BaseRounding(bits, record.get("experts") is True)
    return AdapterFiles(path or folder, options, folder / ADAPTER_CONFIG, rounding)


def record_base_rounding(folder: Path, rounding: BaseRounding) -> None:
    with writing(folder):
        (folder / BASE_FORMAT).write_text(json.dumps(asdict(rounding)) + "\n", encoding="utf-8")


def is_merged_into(weights: Path, adapter: AdapterFiles) -> bool | None:
    """None if the named base is not on this machine, or calls its layers otherwise. Downloads nothing."""
    if not isinstance(base := adapter.options.get("base_model_name_or_path"), str) or not base:
        return False
    local = Path(os.path.expanduser(base))
    folders = [local] if os.path.isdir(local) else cached_commits(base).values()
    verdicts = [_differs_by(weights, found, adapter.path) for found in map(find_weights, folders) if found]
    return any(verdicts) or (False if False in verdicts else None)


def _differs_by(weights: Path, base: Path, adapter: Path) -> bool | None:
    try:
        with WeightFiles(weights) as ours, WeightFiles(base) as theirs, WeightFiles(adapter) as factors:
            for key in (key for key in factors.specs if key.endswith(".lora_A.weight")):
                name = key.removeprefix("base_model.model.").replace(".lora_A", "")
                if name in ours.specs and name in theirs.specs:
                    update = factors.read(key.replace(".lora_A.", ".lora_B.")).float() @ factors.read(key).float()
                    change = (ours.read(name).float() - theirs.read(name).float()).flatten()
                    # A Conv1D stores the transpose.
                    return any(torch.cosine_similarity(change, u.flatten(), 0) > _ALIGNED for u in (update, update.T))
    except (ModelError, KeyError, RuntimeError):  # what does not fit is told when the model is loaded
        pass
    return None
