"""Which of a model's weights train quantized, and by which rule."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from torch import nn

from shardwise.config.moq import MoQSettings, Rule, Selection
from shardwise.config.moq_schema import EigenvalueSettings
from shardwise.errors import ConfigError
from shardwise.materialize.report import listing
from shardwise.policy.tree import conv1d_class
from shardwise.quant.moq.groups import Groups
from shardwise.torch_internals import parameters_of

_CONVOLUTIONS = nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d
Rename = Callable[[str], str]  # takes the names of wrappers, such as torch.compile's, out of a dotted name


class Chosen(NamedTuple):
    param: nn.Parameter
    rule: Rule
    groups: Groups


def choose_weights(model: nn.Module, settings: MoQSettings, rename: Rename) -> dict[str, Chosen]:
    """By their first names, in the model's order. A tied weight is quantized in all its uses."""
    layers = {
        _in_base(rename(name)): module
        for name, module in model.named_modules(remove_duplicate=False)
        if not _is_adapter(name) and _is_layer(module) and _is_quantizable(parameters_of(module).get("weight"))
    }
    rules: dict[int, Rule] = {}
    matched: dict[str, tuple[Selection, str]] = {}
    first_layers: dict[int, str] = {}
    for selection in settings.selections:
        if selection.patterns is None:
            rules = {
                id(param): selection.rule
                for name, param in model.named_parameters()
                if _is_quantizable(param) and not _is_adapter(name)
            }
        for name, pattern in _matches(selection, layers):
            if name in matched:
                raise ConfigError(
                    f"The layer {name} is matched twice: by {matched[name][1]!r} in '{matched[name][0].key}', and by "
                    f"{pattern!r} in '{selection.key}'. Narrow one of the two."
                )
            matched[name], weight = (selection, pattern), id(layers[name].weight)
            first = first_layers.setdefault(weight, name)
            if rules.setdefault(weight, selection.rule) != selection.rule:
                raise ConfigError(
                    f"{first} and {name} share one weight, but '{matched[first][0].key}' and '{selection.key}' differ. "
                    "Put both layers into one group."
                )
    if not rules:
        raise ConfigError("MoQ is enabled, but the model has no weight of two or more dimensions. Switch it off.")
    holders = {id(layer.weight): layer for layer in reversed(layers.values())}
    return {
        rename(name): Chosen(param, rule, _groups(tuple(param.shape), rule, holders.get(id(param))))
        for name, param in model.named_parameters()
        if (rule := rules.get(id(param))) is not None
    }


def choose_blocks(
    model: nn.Module, usual: Mapping[str, nn.Module], settings: EigenvalueSettings, rename: Rename
) -> dict[str, nn.Module]:
    """Those whose curvature is measured."""
    blocks = {rename(name): block for name, block in usual.items()}
    if path := settings.layer_name:
        modules = {rename(name): module for name, module in model.named_modules()}
        if path not in modules or next(modules[path].children(), None) is None:
            lists = [repr(each) for each in dict.fromkeys(name.rpartition(".")[0] for name in blocks)]
            advice = f"Try {listing(lists)}, or leave it out." if lists else "See model.named_modules()."
            raise ConfigError(f"eigenvalue.layer_name is {path!r}, which is no list of blocks in the model. {advice}")
        blocks = {f"{path}.{name}": child for name, child in modules[path].named_children()}
    if not blocks:
        raise ConfigError("The model has no blocks whose eigenvalues could be compared. Set eigenvalue.layer_name.")
    if settings.layer_num > len(blocks):
        raise ConfigError(
            f"eigenvalue.layer_num is {settings.layer_num}, but there are {len(blocks)} blocks. Leave it out for all."
        )
    first = list(blocks.items())[: settings.layer_num or None]
    return {name: block for name, block in first if next(block.parameters(), None) is not None}


def _is_adapter(name: str) -> bool:
    return re.search(r"\.lora_(embedding_)?[AB]\.", name) is not None


def _in_base(name: str) -> str:
    """Patterns mean the same layers with and without PEFT's wrappers."""
    return name.removeprefix("base_model.model.").removesuffix(".base_layer")


def _is_layer(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | nn.Embedding | _CONVOLUTIONS) or conv1d_class(module) is not None


def _is_quantizable(param: nn.Parameter | None) -> bool:
    return param is not None and param.dim() >= 2 and param.numel() > 0 and param.is_floating_point()


def _matches(selection: Selection, layers: Mapping[str, nn.Module]) -> Iterator[tuple[str, str]]:
    for pattern in selection.patterns or ():
        names = [name for name in layers if pattern == "*" or re.search(pattern, name)]
        if not names:
            kinds = list(dict.fromkeys(name.rpartition(".")[2] for name in layers))
            raise ConfigError(
                f"{pattern!r} in '{selection.key}.modules' matches no linear, embedding or convolution layer. "
                + (f"It is a regex, searched in names that end in {listing(kinds)}." if kinds else "There is none.")
            )
        yield from ((name, pattern) for name in names)


def _groups(shape: tuple[int, ...], rule: Rule, layer: nn.Module | None) -> Groups:
    if rule.group_size is None:
        return Groups.runs(shape, rule.groups)
    transposed = layer is not None and conv1d_class(layer) is not None
    inputs = shape[0] if transposed else math.prod(shape[1:]) if isinstance(layer, _CONVOLUTIONS) else shape[-1]
    return Groups.along_inputs(shape, inputs, rule.group_size, transposed)
