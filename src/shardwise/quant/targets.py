"""The matrices of a model that can be quantized, and the format of each."""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.config import did_you_mean
from shardwise.config.quantization import Quantization
from shardwise.errors import ConfigError, ModelError
from shardwise.formats import UNIT, Format, Packed, as_matrix, as_stored
from shardwise.materialize import Source
from shardwise.materialize.adapters import without_adapters
from shardwise.materialize.model_tensors import model_tensors
from shardwise.materialize.precision import kept_in_float32
from shardwise.materialize.recording.watch import unwatch
from shardwise.nn.quantized_weight import PackedMatrix, QuantizedWeight, floats_in_state_dict, trade_places
from shardwise.policy.stacks import routers_of, stacks_of
from shardwise.policy.tree import conv1d_class
from shardwise.quant.folder import PackedSpec
from shardwise.torch_internals import parameters_of, state_dict_hooks

_FLOAT_SHARE = 0.25  # of the values; beyond it the saving is not what a user expects


@dataclass(frozen=True, eq=False)
class Target:
    """The weight of one layer, or of several that are tied. Stacked experts are one matrix: each under the last."""

    name: str  # as in `named_parameters()`
    param: Tensor
    layers: tuple[nn.Module, ...]
    layer_names: tuple[str, ...]  # without PEFT's wrappers
    transposed: bool  # stored as [inputs, outputs]
    shape: tuple[int, int]  # [outputs, inputs]
    is_side_table: bool  # an embedding of positions or token types: tiny, and added to every token
    experts: int = 0  # how many are stacked
    attribute: str = "weight"  # of the layers

    def as_matrix(self, tensor: Tensor) -> Tensor:
        """From the parameter's shape to `shape`."""
        return as_matrix(tensor, self.transposed)

    def as_stored(self, matrix: Tensor) -> Tensor:
        return as_stored(matrix, self.transposed, self.experts)

    def spec(self, format: Format) -> PackedSpec:
        return PackedSpec(format, self.shape, self.transposed, self.experts)

    def weight_of(self, packed: Packed, dtype: torch.dtype | None = None) -> QuantizedWeight:
        """What can stand in for the parameter."""
        return QuantizedWeight(PackedMatrix(packed, None, self.experts), self.transposed, dtype or self.param.dtype)

    @property
    def packed(self) -> Packed | None:
        """What the model computes with, if it is quantized."""
        return self.param.matrix.packed if isinstance(self.param, QuantizedWeight) else None

    def matches(self, pattern: str) -> bool:
        pattern = pattern.removesuffix(".weight")
        return any(fnmatchcase(name, each) for name in self.layer_names for each in (pattern, f"*.{pattern}"))


def find_targets(model: nn.Module) -> list[Target]:
    """The weights of linear layers, embeddings and stacked experts. An adapter's are left out."""
    holders = defaultdict(list)
    for module in model.modules():
        for attribute, own in parameters_of(module).items():
            holders[id(own)].append((module, attribute))
    base, targets = without_adapters(model, model_tensors(model)), []
    tokens = _token_embeddings(base.model)
    for name, entry in base.tensors.items():
        param, held = entry.tensor, holders[id(entry.tensor)]
        storage = {(_is_transposed(layer, attribute), attribute) for layer, attribute in held}
        transposed, attribute = storage.pop() if len(storage) == 1 else (None, "")
        if transposed is None or param.dim() != (2 if attribute == "weight" else 3) or not param.is_floating_point():
            continue
        layers, experts = tuple(layer for layer, _ in held), len(param) if param.dim() == 3 else 0
        outputs, inputs = param.shape[-2:][:: -1 if transposed else 1]
        if outputs and inputs >= UNIT:
            is_side = bool(tokens) and all(isinstance(each, nn.Embedding) and each not in tokens for each in layers)
            names = tuple(each if experts else each.rpartition(".")[0] for each in entry.names)
            shape = max(1, experts) * outputs, inputs
            targets.append(Target(name, param, layers, names, transposed, shape, is_side, experts, attribute))
    return targets


def usual_targets(model: nn.Module) -> list[Target]:
    """Without routers, and without those that the model keeps in fp32 even beside bf16."""
    kept, routers = kept_in_float32(model, torch.bfloat16), routers_of(model)
    precise = {id(param) for name, param in model.named_parameters() if name in kept}
    return [each for each in find_targets(model) if id(each.param) not in precise and routers.isdisjoint(each.layers)]


def install(target: Target, matrix: PackedMatrix, dtype: torch.dtype) -> None:
    """The parameter stays the same object, and lets go of its floats."""
    unwatch(target.param)
    trade_places(target.param, QuantizedWeight(matrix, target.transposed, dtype))
    for layer in target.layers:
        if floats_in_state_dict not in state_dict_hooks(layer):
            layer.register_state_dict_post_hook(floats_in_state_dict)


def choose_formats(
    targets: Sequence[Target], asked: Quantization, precise: Collection[str] = ()
) -> dict[Target, Format]:
    """Those that stay in floats are left out, as are the `precise` ones that no pattern names."""
    for pattern, _ in asked.by_name:
        if not any(target.matches(pattern) for target in targets):
            names = {name.rpartition(".")[2] for target in targets for name in target.layer_names}
            raise ConfigError(
                f"quant.bits names {pattern!r}, but no quantized layer matches. {did_you_mean(pattern, names)}"
            )
    formats = {}
    for target in targets:
        usual = None if target.name in precise else 8 if target.is_side_table else asked.bits
        bits = next((bits for pattern, bits in asked.by_name if target.matches(pattern)), usual)
        if bits is not None:
            formats[target] = Format(bits, asked.group_size, asked.symmetric)
    if not formats:
        raise ModelError(
            f"Nothing in this model is to be quantized: that takes an nn.Linear, Conv1D or nn.Embedding with {UNIT} or "
            "more inputs. Keep it in floats."
        )
    return formats


def formats_for(model: nn.Module, asked: Quantization | None, weights: Source) -> dict[Target, Format]:
    """What was asked for, or what a quantized folder or the model itself holds. Empty for a model in floats."""
    is_quantized = weights.is_quantized or any(isinstance(param, QuantizedWeight) for param in model.parameters())
    if not is_quantized:
        if asked is None:
            return {}
        targets, usual_names = find_targets(model), {target.name for target in usual_targets(model)}
        return choose_formats(targets, asked, {target.name for target in targets} - usual_names)
    formats = {}
    for target in find_targets(model):
        if target.packed is not None:
            if weights.provides(target.name):
                raise ConfigError("This model is quantized, and checkpoint= would replace its weights. Leave it out.")
            formats[target] = target.packed.format
        elif (found := weights.packed(target.name)) is not None:
            if found[1] != target.transposed:
                raise ModelError(f"{target.name} was quantized for another kind of layer. Use the folder's own model.")
            formats[target] = found[0].format
    usual = [replace(format, positive=False) for format, _ in Counter(formats.values()).most_common(1)]
    if asked is not None and (asked.by_name or Format(asked.bits, asked.group_size, asked.symmetric) not in usual):
        raise ConfigError(
            f"These weights are quantized already ({', '.join(map(str, usual))}), and rounding them again would add "
            "to their error. Leave dtype and quant out, or start from the floating-point model."
        )
    return formats


def warn_of_floats(model: nn.Module, packed: Collection[Target]) -> None:
    """Of weights that are no targets, such as a convolution's."""
    known = {id(target.param) for target in find_targets(model)}
    others = {name: param.numel() for name, param in model.named_parameters() if id(param) not in known}
    share = sum(others.values()) / (sum(others.values()) + sum(target.param.numel() for target in packed))
    if share > _FLOAT_SHARE:
        logging.getLogger("shardwise").warning(
            "%.0f%% of this model's values stay in floats, such as %s: only the weights of nn.Linear, Conv1D, "
            "nn.Embedding and transformers' stacked experts are quantized.",
            100 * share,
            max(others, key=others.__getitem__),
        )


def _is_transposed(layer: nn.Module, attribute: str) -> bool | None:
    """None for a parameter that is not quantized."""
    if attribute != "weight":
        return stacks_of(layer).get(attribute)
    if isinstance(layer, nn.Linear) or (isinstance(layer, nn.Embedding) and layer.max_norm is None):
        return False
    return True if conv1d_class(layer) is not None else None


def _token_embeddings(model: Any) -> set[nn.Module]:
    found: set[nn.Module] = set()
    for module in model.modules():
        try:
            found.update(module.get_input_embeddings().modules())
        except (AttributeError, NotImplementedError):
            continue
    return found


def with_fixed_weights(model: Any) -> Any:
    """In eval mode RWKV divides its weights in place, as a guard for fp16. Packed ones cannot be, and need not be."""
    if getattr(model.config, "rescale_every", 0):
        model.config.rescale_every = 0
    return model
