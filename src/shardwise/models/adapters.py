"""A PEFT adapter's folder."""

from __future__ import annotations

import json
from pathlib import Path

from shardwise.errors import ModelError
from shardwise.models.source import AdapterFiles
from shardwise.storage import read_json
from shardwise.storage.safetensors import writing

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")  # best first
BASE_FORMAT = "base_quantization.json"  # a file of its own, as PEFT warns of any key in its config that it lacks


def find_adapter_weights(folder: Path) -> Path | None:
    return next((folder / name for name in ADAPTER_WEIGHTS if (folder / name).is_file()), None)


def read_adapter_folder(folder: Path, name: str, weights: bool) -> AdapterFiles:
    options, path = read_json(folder / ADAPTER_CONFIG), find_adapter_weights(folder)
    if path is None and weights:
        raise ModelError(f"{name} has no {ADAPTER_WEIGHTS[0]}. Save or download the adapter again.")
    bits = None
    if (folder / BASE_FORMAT).is_file():
        bits = read_json(folder / BASE_FORMAT).get("bits")
        if type(bits) is not int or not 2 <= bits <= 8:
            raise ModelError(f'{folder / BASE_FORMAT} has "bits": {bits!r}. Set it to the --base-bits of the run.')
    return AdapterFiles(path or folder, options, folder / ADAPTER_CONFIG, bits)


def record_base_bits(folder: Path, bits: int) -> None:
    with writing(folder):
        (folder / BASE_FORMAT).write_text(json.dumps({"bits": bits}) + "\n", encoding="utf-8")
