"""A quantized model as its writers take it: tensors under their logical names, each made only when it is asked for."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise.errors import ConfigError, ModelError
from shardwise.formats import UNIT, Format, Packed
from shardwise.layout import Box, Piece
from shardwise.materialize import Source
from shardwise.materialize.model_tensors import model_tensors
from shardwise.policy import find_blocks
from shardwise.quant.folder import PackedSpec
from shardwise.quant.targets import Target
from shardwise.quant.window import Window
from shardwise.storage import TensorSpec


class Item(NamedTuple):
    spec: PackedSpec | TensorSpec
    make: Callable[[], Any]  # gives a `Packed` for an entry, and otherwise a tensor


def contents_of(model: nn.Module, source: Source, formats: Mapping[Target, Format]) -> dict[str, Item]:
    """Rounds plainly. Tied tensors come once, under their first name."""
    targets, items = {target.name: target for target in formats}, {}
    for slot in model_tensors(model):
        name = slot.names[0]
        if (target := targets.get(name)) is not None:
            entry = PackedSpec(formats[target], target.shape, target.transposed)
            items[name] = Item(entry, partial(_rounded, source, Window.of(target, entry.format)))
        elif slot.saved_names and (dtype := source.stored_dtype(name)) is not None:
            spec = TensorSpec(tuple(slot.tensor.shape), dtype)
            items[slot.saved_names[0]] = Item(spec, partial(_unchanged, source, name, spec))
    return items


def _rounded(source: Source, window: Window) -> Packed:
    if (stored := source.packed(window.target.name)) is not None:
        return stored[0]
    window.quantize_from(source, out := Packed.empty(window.format, *window.shape))
    return out


def _unchanged(source: Source, name: str, spec: TensorSpec) -> Tensor:
    whole = Box.whole(spec.shape)
    source.fill(name, [Piece(whole, whole)], out := torch.empty(spec.shape, dtype=spec.dtype, device="cpu"))
    return out


def in_blocks(model: nn.Module, targets: list[Target]) -> list[Target]:
    """Those that a budget is about. In a model without blocks, all."""
    inside = {module for block in find_blocks(model).values() for module in block.modules()}
    return [target for target in targets if inside.issuperset(target.layers)] or targets


def bits_per_weight(formats: Mapping[Target, Format]) -> float:
    """The mean, with scales, zero points and the padding of rows."""
    size = sum(Packed.empty(format, *target.shape, device="meta").nbytes for target, format in formats.items())
    return 8 * size / sum(target.param.numel() for target in formats)


def is_plain_format(format: Format) -> bool:
    """Whether plain rounding may choose it."""
    return format.symmetric and format.group_size == UNIT


def costs_within(budget: float, targets: list[Target], widths: Iterable[int]) -> tuple[int, dict[int, float]]:
    """The widest width that fits, and the bits a weight that each takes."""
    if not targets:
        raise ModelError("This model has no linear layer or embedding with 32 or more inputs. Keep it in floats.")
    costs = {bits: bits_per_weight(dict.fromkeys(targets, Format(bits))) for bits in widths}
    if not (fitting := [bits for bits, cost in costs.items() if round(cost, 4) <= budget]):
        raise ConfigError(
            f"{budget:g} bits a weight are too few: the narrowest codes, of {min(costs)} bits, take "
            f"{round(min(costs.values()), 4):g} with their scales. Allow at least that."
        )
    return max(fitting), costs
