"""Writes the folder, one tensor at a time. It can be opened as a model only when all of it is on the disk."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.errors import ModelError
from shardwise.formats import Format, Packed, row_blocks, unpack
from shardwise.quant.compressed_tensors.serving import names_in_files
from shardwise.quant.contents import Item
from shardwise.quant.folder import Entry
from shardwise.quant.writing import staged
from shardwise.storage import SafetensorsWriter, TensorSpec, read_json
from shardwise.storage.durable import sync
from shardwise.storage.folder import SAFETENSORS

_METHOD, _LAYOUT = "compressed-tensors", "pack-quantized"


def is_compressed_folder(folder: Path) -> bool:
    """Whether it is one that was written here, and so may be replaced."""
    try:
        return read_json(folder / "config.json")["quantization_config"]["producer"] == "shardwise"
    except (ModelError, KeyError, TypeError):
        return False


def write_compressed(
    folder: Path, model: Any, items: Mapping[str, Item], write_small_files: Callable[[Path], None], stale: Iterable[str]
) -> int:
    """Returns the bytes of the weights. `stale` has patterns for the small files of a model that is replaced."""
    plain = {name: TensorSpec(spec.shape, torch.float32) for name, (spec, _) in items.items()}
    keys = names_in_files(model, plain)
    with staged(folder) as staging:
        write_small_files(staging)
        config = read_json(staging / "config.json") | {"quantization_config": _describe(model, items, keys)}
        (staging / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        _write_weights(staging / SAFETENSORS, {keys[name]: item for name, item in items.items()})
        files = [path for path in staging.rglob("*") if path.is_file()]
        for path in files:
            sync(path)
        for path in (folder / SAFETENSORS, *(path for pattern in stale for path in folder.glob(pattern))):
            path.unlink(missing_ok=True)
        sync(folder)
        for path in sorted(files, key=lambda path: (path.name == SAFETENSORS, path.name != "config.json")):
            place = folder / path.relative_to(staging)
            place.parent.mkdir(exist_ok=True)
            path.replace(place)
    return (folder / SAFETENSORS).stat().st_size


def _describe(model: nn.Module, items: Mapping[str, Item], keys: Mapping[str, str]) -> dict[str, Any]:
    layers: dict[Format, list[str]] = defaultdict(list)
    for name, (spec, _) in items.items():
        if isinstance(spec, Entry):  # transformers looks for the module's name, and vLLM for the file's
            layers[spec.format] += dict.fromkeys(each.removesuffix(".weight") for each in (name, keys[name]))
    packed = {name for names in layers.values() for name in names}
    # transformers' `dequantize=True` reads every layer as the first group says. With the widest first that fails,
    # where another order would give wrong weights.
    order = sorted(layers, key=lambda format: (-format.bits, format.group_size))
    return {
        "quant_method": _METHOD,
        "format": _LAYOUT,
        "quantization_status": "compressed",
        "producer": "shardwise",
        "config_groups": {f"group_{index}": _scheme(format, layers[format]) for index, format in enumerate(order)},
        "ignore": [name for name, each in model.named_modules() if isinstance(each, nn.Linear) and name not in packed],
    }


def _scheme(format: Format, layers: list[str]) -> dict[str, Any]:
    weights = {"num_bits": format.bits, "type": "int", "symmetric": True, "strategy": "group"}
    weights |= {"group_size": format.group_size, "dynamic": False}
    return {"targets": layers, "weights": weights, "input_activations": None, "format": _LAYOUT}


def _write_weights(path: Path, items: Mapping[str, Item]) -> None:
    specs: dict[str, TensorSpec] = {}
    for name, (spec, _) in items.items():
        if isinstance(spec, Entry):
            outputs, inputs = spec.shape
            specs[f"{name}_packed"] = TensorSpec((outputs, inputs * spec.format.bits // 32), torch.int32)
            specs[f"{name}_scale"] = TensorSpec((outputs, spec.format.groups(inputs)), torch.float16)
            specs[f"{name}_shape"] = TensorSpec((2,), torch.int64)
        else:
            specs[name] = spec
    with SafetensorsWriter(path, specs, {"format": "pt"}) as file:
        for name, item in items.items():
            if isinstance(made := item.make(), Packed):
                file.write(f"{name}_packed", _words(made))
                file.write(f"{name}_scale", made.scales)
                file.write(f"{name}_shape", torch.tensor(made.shape, device="cpu"))
            else:
                file.write(name, made)


def _words(weight: Packed) -> Tensor:
    """The same codes as ours, in the order of the columns, from the low bits of each word up."""
    bits, inputs = weight.format.bits, weight.in_features
    out = torch.empty(weight.out_features, inputs * bits // 8, dtype=torch.uint8, device="cpu")
    for start, stop in row_blocks(*weight.shape, weight.device):
        codes = unpack(weight.codes[start:stop], bits, inputs)
        out[start:stop] = codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4
    return out.view(torch.int32)
