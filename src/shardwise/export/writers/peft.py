"""Adapters as PEFT's `save_pretrained` writes them."""

import json
from pathlib import Path

from shardwise.errors import ConfigError
from shardwise.export.model import ExportedModel
from shardwise.export.writers.huggingface import TensorGroup, write_file
from shardwise.models.adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS, record_base_rounding
from shardwise.storage import TensorSpec


def write_adapters(model: ExportedModel, folder: Path) -> list[TensorSpec]:
    if odd := [name for name in model.adapters if Path(name).name != name or name in ("", "..") or "\0" in name]:
        raise ConfigError(f"The adapter's name {odd[0]!r} cannot be a folder's. Give it one without slashes.")
    if model.base_rounding is not None:
        record_base_rounding(folder, model.base_rounding)
    written = []
    for name, adapter in model.adapters.items():
        place = folder if name == "default" else folder / name
        place.mkdir(exist_ok=True)
        text = json.dumps(dict(sorted(adapter.config.items())), indent=2)  # the order of patterns within it matters
        (place / ADAPTER_CONFIG).write_text(text, encoding="utf-8")
        groups = [TensorGroup.of(key, model.tensors[logical]) for key, logical in adapter.tensors.items()]
        written += write_file(place / ADAPTER_WEIGHTS[0], groups)
    return written
