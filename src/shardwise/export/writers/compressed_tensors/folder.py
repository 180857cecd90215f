"""Writes the weights, one tensor at a time, and their description."""

import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.export.model import ExportedModel, LazyTensor
from shardwise.export.writers.compressed_tensors.names import FileTensor, cannot_write, names_in_files
from shardwise.formats import Format, Packed, row_blocks, unpack
from shardwise.policy.stacks import routers_of
from shardwise.quant.folder import PackedSpec
from shardwise.storage import SafetensorsWriter, TensorSpec, read_json
from shardwise.storage.folder import SAFETENSORS

_METHOD, _LAYOUT = "compressed-tensors", "pack-quantized"
_EXPERTS = r"re:.*\.experts\.\d+\..*"  # transformers finds their format only by such a pattern


def write_compressed(exported: ExportedModel, folder: Path) -> None:
    """Adds the weights to a folder that has the model's config, and describes them in that."""
    model, items = exported.module, exported.tensors
    keys = names_in_files(model, list(items))
    config = read_json(folder / "config.json") | {"quantization_config": _describe(model, items, keys)}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    _write_weights(folder / SAFETENSORS, items, keys)


def _describe(
    model: nn.Module, items: Mapping[str, LazyTensor], stored: Mapping[str, list[FileTensor]]
) -> dict[str, Any]:
    keys = {name: first.key for name, (first, *_) in stored.items()}
    layers: dict[Format, list[str]] = defaultdict(list)
    for name, (spec, _) in items.items():
        if (
            isinstance(spec, PackedSpec) and not spec.experts
        ):  # transformers looks for the module's name, and vLLM for the file's
            layers[spec.format] += dict.fromkeys(each.removesuffix(".weight") for each in (name, keys[name]))
    of_experts = {getattr(items[name].spec, "format", None) for name in items if stored[name][0].rows is not None}
    if None in of_experts or len(of_experts) > 1:
        raise cannot_write("its experts are not all packed in one format")
    for format in filter(None, of_experts):
        layers[format].append(_EXPERTS)
    packed = {name for names in layers.values() for name in names}
    linear = {each for each in model.modules() if isinstance(each, nn.Linear)} | routers_of(model)  # as vLLM has them
    floats = [name for name, each in model.named_modules() if each in linear and name not in packed]
    floats += [keys.get(f"{name}.weight", name).removesuffix(".weight") for name in floats]
    # transformers' `dequantize=True` reads every layer as the first group says. With the widest first that fails,
    # where another order would give wrong weights.
    order = sorted(layers, key=lambda format: (-format.bits, format.group_size))
    return {
        "quant_method": _METHOD,
        "format": _LAYOUT,
        "quantization_status": "compressed",
        "producer": "shardwise",
        "config_groups": {f"group_{index}": _scheme(format, layers[format]) for index, format in enumerate(order)},
        "ignore": list(dict.fromkeys(floats)),
    }


def _scheme(format: Format, layers: list[str]) -> dict[str, Any]:
    weights = {"num_bits": format.bits, "type": "int", "symmetric": True, "strategy": "group"}
    weights |= {"group_size": format.group_size, "dynamic": False}
    return {"targets": layers, "weights": weights, "input_activations": None, "format": _LAYOUT}


def _write_weights(path: Path, items: Mapping[str, LazyTensor], stored: Mapping[str, list[FileTensor]]) -> None:
    specs: dict[str, TensorSpec] = {}
    for name, (spec, _) in items.items():
        for key, rows in stored[name]:
            if isinstance(spec, PackedSpec):
                outputs, inputs = spec.shape[0] if rows is None else len(rows), spec.shape[1]
                specs[f"{key}_packed"] = TensorSpec((outputs, inputs * spec.format.bits // 32), torch.int32)
                specs[f"{key}_scale"] = TensorSpec((outputs, spec.format.groups(inputs)), torch.float16)
                specs[f"{key}_shape"] = TensorSpec((2,), torch.int64)
            else:
                specs[key] = spec
    with SafetensorsWriter(path, specs, {"format": "pt"}) as file:
        for name, item in items.items():
            made = item.make()
            for key, rows in stored[name]:
                if isinstance(made, Packed):
                    words, scales = _as_served(key, part := made if rows is None else made.rows(rows.start, rows.stop))
                    file.write(f"{key}_packed", words)
                    file.write(f"{key}_scale", scales)
                    file.write(f"{key}_shape", torch.tensor(part.shape, device="cpu"))
                else:
                    file.write(key, made)


def _as_served(name: str, weight: Packed) -> tuple[Tensor, Tensor]:
    """The same values, with positive scales, and the codes in the columns' order from the low bits of each word up."""
    (bits, size), inputs = (weight.format.bits, weight.format.group_size), weight.in_features
    out = torch.empty(weight.out_features, inputs * bits // 8, dtype=torch.uint8, device="cpu")
    for start, stop in row_blocks(*weight.shape, weight.device):
        signs = weight.scales[start:stop].sign().short().repeat_interleave(size, 1)
        steps = (unpack(weight.codes[start:stop], bits, inputs).short() - weight.format.middle) * signs
        if steps.max() >= weight.format.middle:
            raise cannot_write(f"{name} was rounded with negative scales, which vLLM misreads")
        codes = (steps + weight.format.middle).to(torch.uint8)
        out[start:stop] = codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4
    return out.view(torch.int32), weight.scales.abs().masked_fill_(weight.scales == 0, torch.finfo(torch.float16).tiny)
