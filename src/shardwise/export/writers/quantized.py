"""Writes the weights of a quantized folder, and their manifest."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardwise.export.model import ExportedModel
from shardwise.formats import Packed
from shardwise.quant.folder import KIND, MANIFEST, WEIGHTS, PackedSpec, checksum
from shardwise.quant.moq.runs import Runs
from shardwise.storage import SafetensorsWriter, TensorSpec

_CACHE_LINE = 64


def write_quantized(model: ExportedModel, folder: Path) -> list[TensorSpec]:
    tensors = model.tensors
    specs: dict[str, TensorSpec] = {}
    for name, (spec, _) in tensors.items():
        specs |= {name: spec} if isinstance(spec, TensorSpec) else spec.specs(name)
    with SafetensorsWriter(folder / WEIGHTS, specs, alignment=_CACHE_LINE) as file:
        for name, lazy in tensors.items():
            if isinstance(made := lazy.make(), Packed | Mapping):
                for part, tensor in (made.tensors() if isinstance(made, Packed) else made).items():
                    file.write(f"{name}.{part}", tensor)
            else:
                file.write(name, made)
    matrices = {name: spec for name, (spec, _) in tensors.items() if isinstance(spec, PackedSpec)}
    version = max(
        (spec.version for spec in matrices.values()), default=1
    )  # so that earlier releases read what they can
    with (folder / WEIGHTS).open("rb") as written:
        manifest: dict[str, Any] = {"format": KIND, "version": version, "xxh3_64": checksum(written.fileno())}
    manifest["matrices"] = {name: spec.to_json() for name, spec in matrices.items()}
    if runs := {name: spec.to_json() for name, (spec, _) in tensors.items() if isinstance(spec, Runs)}:
        manifest["runs"] = runs
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")
    return list(specs.values())
