"""Writes a GGUF file, one tensor at a time."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from shardwise.export.digest import GGUF_KEY
from shardwise.export.model import ExportedModel, LazyTensor
from shardwise.export.writers.gguf.architecture import Architecture, cannot_write
from shardwise.export.writers.gguf.blocks import WIDTHS, as_blocks, row_bytes
from shardwise.export.writers.gguf.generation import describe_sampling
from shardwise.export.writers.gguf.vocabulary import describe_tokenizer
from shardwise.formats import UNIT, Format, Packed
from shardwise.materialize.conversion import is_transformers_model
from shardwise.quant.folder import PackedSpec
from shardwise.quant.targets import Target
from shardwise.storage import TensorSpec


def check_model(model: Any, targets: Sequence[Target]) -> None:
    """Raises what `write_gguf` would, of the architecture and the shapes."""
    if not is_transformers_model(model):
        raise cannot_write(f"a {type(model).__name__} is no model of transformers")
    architecture = Architecture(model)
    architecture.describe(writer := gguf.GGUFWriter(None, architecture.name))
    for name, _ in model.named_parameters():
        architecture.tensor_name(name)
    for target in targets:
        _announce(writer, target.name, PackedSpec(Format(8), target.shape, target.transposed))


def check_tokenizer(model: Any, tokenizer: Any) -> None:
    _describe_generation(gguf.GGUFWriter(None, Architecture(model).name), tokenizer, model)


def write_gguf(exported: ExportedModel, path: Path, tokenizer: Any, origin: str = "") -> None:
    """What is not quantized is written in float32."""
    model, items = exported.module, exported.tensors
    architecture = Architecture(model)
    writer = gguf.GGUFWriter(None, architecture.name)
    writer.add_string(GGUF_KEY, origin)
    writer.add_name(Path(model.config.name_or_path).name)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    tensors = {name: LazyTensor.of(tensor) for name, tensor in architecture.describe(writer).items()}
    tensors |= {architecture.tensor_name(name): item for name, item in items.items()}
    for name, item in tensors.items():
        _announce(writer, name, item.spec)
    widths = Counter(spec.format.bits for spec, _ in items.values() if isinstance(spec, PackedSpec))
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_Q{widths.most_common()[0][0]}_0" if widths else "ALL_F32"])
    differences = _describe_generation(writer, tokenizer, model)
    with closing(writer):
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, item in tensors.items():
            rows = as_blocks(made) if isinstance(made := item.make(), Packed) else made.float()
            writer.write_tensor_data(architecture.in_order(name, rows).contiguous().numpy())
    if differences:
        logging.getLogger("shardwise").warning(
            "A GGUF file cannot hold all of this model's settings. llama.cpp differs from transformers in that %s.",
            "; ".join(differences),
        )


def _describe_generation(writer: Any, tokenizer: Any, model: Any) -> list[str]:
    """Returns how llama.cpp will differ from transformers."""
    differences = describe_tokenizer(writer, tokenizer, model)
    return differences + describe_sampling(writer, model.generation_config, Architecture(model).context_length)


def _announce(writer: Any, name: str, spec: PackedSpec | TensorSpec) -> None:
    if isinstance(spec, TensorSpec):
        writer.add_tensor_info(name, spec.shape, np.dtype(np.float32), spec.nbytes // spec.dtype.itemsize * 4)
        return
    (outputs, inputs), bits = spec.shape, spec.format.bits
    if bits not in WIDTHS or spec.format != Format(bits):
        raise cannot_write(f"{name} has {spec.format}, and GGUF takes 4, 5 or 8 bits in symmetric groups of {UNIT}")
    if inputs % UNIT:
        raise cannot_write(f"{name} has {inputs} inputs, and GGUF takes only multiples of {UNIT}")
    width, kind = row_bytes(bits, inputs), gguf.GGMLQuantizationType[f"Q{bits}_0"]
    writer.add_tensor_info(name, (outputs, width), np.dtype(np.uint8), outputs * width, kind)
