"""Which matrices vLLM runs quantized, and how. The widths and groups are those of its Marlin kernels."""

import copy
import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from shardwise.export.writers.compressed_tensors.names import cannot_write, names_in_files
from shardwise.formats import UNIT, Format
from shardwise.materialize.conversion import is_transformers_model
from shardwise.materialize.model_tensors import model_tensors
from shardwise.policy import find_blocks
from shardwise.quant.targets import Target, usual_targets

_WIDTHS, _GROUP_SIZES = (4, 8), (32, 64, 128)
# Layers of one module that vLLM joins into one matrix.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
)


def formats_of(model: nn.Module, targets: Sequence[Target]) -> dict[Target, tuple[Format, ...]]:
    """Embeddings and output layers get none: vLLM cannot tie a packed one, and most of its models cannot load one."""
    if not is_transformers_model(model):
        raise cannot_write(f"a {type(model).__name__} is no model of transformers")
    inside = {module for block in find_blocks(model).values() for module in block.modules()} - _towers(model)
    known = {id(target.param) for target in targets}
    for name, module in model.named_modules():
        if module in inside and any(each.dim() > 2 and id(each) not in known for each in module.parameters(False)):
            raise cannot_write(f"{name} holds a convolution or experts that would stay in floats")
    formats: dict[Target, tuple[Format, ...]] = dict.fromkeys(targets, ())
    for target in targets:
        if inside.issuperset(target.layers) and not isinstance(target.layers[0], nn.Embedding):
            _check(target)
            alike = [each for each in targets if each.experts] if target.experts else [target]
            sizes = [size for size in _GROUP_SIZES if not any(each.shape[1] % size for each in alike)]
            # Marlin reads scales as unsigned when it rounds activations. 8-bit codes can be negated afterwards.
            formats[target] = tuple(Format(bits, size, positive=bits < 8) for bits in _WIDTHS for size in sizes)
    if not any(formats.values()):
        raise cannot_write(f"its blocks have no linear layer with {UNIT} or more inputs")
    names_in_files(model, [slot.names[0] for slot in model_tensors(model)])
    return formats


def _towers(model: Any) -> set[nn.Module]:
    """What a multimodal model has beside its language model. Text cannot calibrate it, nor can all load it packed."""
    if model.config.get_text_config() is model.config:
        return set()
    return set(model.modules()) - set(model.get_decoder().modules())


def warn_if_unloadable(model: Any) -> None:
    """transformers initializes a model after loading it, which in some architectures reads a packed layer's weight."""
    with torch.device("meta"):
        twin = type(model)(copy.deepcopy(model.config))
    for target, formats in formats_of(twin, usual_targets(twin)).items():
        if formats and not target.experts:  # those it unpacks
            del target.layers[0].weight
    try:
        twin.initialize_weights()
    except AttributeError:
        logging.getLogger("shardwise").warning(
            "transformers cannot load a %s from compressed-tensors, since it looks for the weights of packed layers. "
            "The folder is for vLLM only.",
            type(model).__name__,
        )


def fused(targets: Sequence[Target]) -> list[list[Target]]:
    """vLLM needs one format for a layer's experts, and transformers one for all of them."""
    found = defaultdict(list)
    for target in targets:
        parent, _, last = target.layer_names[0].rpartition(".")
        for names in _FUSED:
            if last in names:
                found[parent, names].append(target)
    return [each for each in (*found.values(), [target for target in targets if target.experts]) if len(each) > 1]


def _check(target: Target) -> None:
    if target.transposed and not target.experts:
        raise cannot_write(f"{target.name} belongs to a Conv1D, and the format has only linear layers")
    if len(target.layer_names) > 1:
        raise cannot_write(f"{target.name} belongs to several layers")
    if target.shape[1] % UNIT:
        raise cannot_write(f"{target.name} has {target.shape[1]} inputs, and vLLM takes only multiples of {UNIT}")
