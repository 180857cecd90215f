"""Writes a GGUF file, one tensor at a time."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from shardwise.export.digest import GGUF_KEY
from shardwise.export.model import ExportedModel, LazyTensor
from shardwise.export.writers.gguf.architectures import Architecture, architecture_of
from shardwise.export.writers.gguf.architectures.base import whole
from shardwise.export.writers.gguf.blocks import TYPES, as_blocks, row_bytes
from shardwise.export.writers.gguf.generation import describe_sampling
from shardwise.export.writers.gguf.refusal import require
from shardwise.export.writers.gguf.vocabulary import describe_tokenizer
from shardwise.formats import Format, Packed
from shardwise.quant.folder import PackedSpec
from shardwise.quant.targets import Target, find_targets


def formats_of(model: Any, targets: Sequence[Target]) -> dict[Target, tuple[Format, ...]]:
    """The types that fit each matrix; with none it stays in floats. Raises what `write_gguf` would, of the model."""
    architecture = architecture_of(model)
    architecture.describe(gguf.GGUFWriter(None, architecture.name))
    for name, _ in model.named_parameters():
        architecture.parts(name)
    return {target: _fitting(architecture, target.name, target.shape[1]) for target in targets}


def left_out(model: Any) -> set[str]:
    """The parameters of towers other than the text's."""
    architecture = architecture_of(model)
    return {name for name, _ in model.named_parameters() if not architecture.parts(name)}


def check_tokenizer(model: Any, tokenizer: Any) -> None:
    architecture = architecture_of(model)
    _describe_generation(gguf.GGUFWriter(None, architecture.name), tokenizer, model, architecture)


def write_gguf(exported: ExportedModel, path: Path, tokenizer: Any, origin: str = "") -> None:
    """What is not quantized is written in float32."""
    model, items = exported.module, dict(exported.tensors)
    architecture, transposed = architecture_of(model), {each.name for each in find_targets(model) if each.transposed}
    writer = gguf.GGUFWriter(None, architecture.name)
    writer.add_string(GGUF_KEY, origin)
    writer.add_name(Path(model.config.name_or_path).name)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    architecture.describe(writer)
    for name, _ in model.named_parameters():
        require(name in items or not architecture.parts(name), f"its {name} is packed, and llama.cpp needs its floats")
    parts = {name: architecture.parts(name) for name in items} | {name: {name: whole} for name in architecture.tensors}
    items |= {name: LazyTensor.of(tensor) for name, tensor in architecture.tensors.items()}
    parts = {name: own for name, own in parts.items() if own}
    for name, own in parts.items():
        kind, blank = _blank(architecture, name, items[name].spec, name in transposed)
        for tensor_name, take in own.items():
            shape, dtype = take(blank).shape, np.dtype(np.float32 if kind is None else np.uint8)
            writer.add_tensor_info(tensor_name, tuple(shape), dtype, shape.numel() * dtype.itemsize, kind)
    writer.add_file_type(_file_type([items[name].spec for name in parts if "blk." in min(parts[name])]))
    differences = _describe_generation(writer, tokenizer, model, architecture) + architecture.differences
    with closing(writer):
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, own in parts.items():
            if isinstance(made := items[name].make(), Packed):
                rows = _by_expert(as_blocks(made), items[name].spec)
            else:
                rows = made.float().mT if name in transposed else made.float()
            for take in own.values():
                writer.write_tensor_data(take(rows).contiguous().numpy())
    if architecture.is_multimodal:
        differences.append("it takes only text")
    if differences:
        logging.getLogger("shardwise").warning(
            "A GGUF file cannot hold all of this model's settings. llama.cpp differs from transformers in that %s.",
            "; ".join(differences),
        )


def _fitting(architecture: Architecture, name: str, inputs: int) -> tuple[Format, ...]:
    uncut = math.gcd(inputs, architecture.uncut_inputs(name))
    return tuple(format for format in TYPES if uncut % format.group_size == 0)


def _blank(architecture: Architecture, name: str, spec: Any, is_transposed: bool) -> tuple[Any, Tensor]:
    """A tensor's type if it is quantized, and what its parts will be taken from, on meta."""
    if not isinstance(spec, PackedSpec):
        blank = torch.empty(spec.shape, device="meta")
        return None, blank.mT if is_transposed else blank
    (outputs, inputs), format = spec.shape, spec.format
    require(format in TYPES, f"{name} has {format}, and of such GGUF takes 4, 5 or 8 bits in symmetric groups of 32")
    require(format in _fitting(architecture, name, inputs), f"{name} cannot be cut into the blocks of {TYPES[format]}")
    blank = torch.empty(outputs, row_bytes(format, inputs), device="meta")
    return gguf.GGMLQuantizationType[TYPES[format]], _by_expert(blank, spec)


def _by_expert(rows: Tensor, spec: PackedSpec) -> Tensor:
    return rows.unflatten(0, (spec.experts, -1)) if spec.experts else rows


def _file_type(specs: Sequence[Any]) -> Any:
    """A label, which programs show. It names the type of most weights."""
    counts = Counter[str]()
    for spec in specs:
        if isinstance(spec, PackedSpec):
            counts[TYPES[spec.format]] += math.prod(spec.shape)
    if not counts:
        return gguf.LlamaFileType.ALL_F32
    name, known = f"MOSTLY_{counts.most_common()[0][0]}", gguf.LlamaFileType.__members__
    return known.get(name) or known[f"{name}_M"]


def _describe_generation(writer: Any, tokenizer: Any, model: Any, architecture: Architecture) -> list[str]:
    """Returns how llama.cpp will differ from transformers."""
    differences = describe_tokenizer(writer, tokenizer, model)
    return differences + describe_sampling(writer, model.generation_config, architecture.context_length)
