"""The formats that each matrix may have, and the choice among them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from torch import nn

from shardwise.errors import ConfigError, ModelError
from shardwise.formats import UNIT, Format
from shardwise.quant.accounting import size_of
from shardwise.quant.calibrated.allocation import allocate
from shardwise.quant.contents import in_blocks, is_plain_format
from shardwise.quant.restrictions import restrictions_for
from shardwise.quant.targets import Target, usual_targets

_WIDTHS = range(2, 9)


class Budget:
    """Looks at no value, so the model may be on meta. Raises if nothing fits."""

    def __init__(self, model: nn.Module, bits: float, format: str, embedding_bits: int, is_plain: bool) -> None:
        targets = usual_targets(model)
        restrictions, inner = restrictions_for(format, model, targets), set(in_blocks(model, targets))
        self.options: dict[Target, list[Format]] = {}  # of the matrices that the budget is about
        self.outer: dict[Target, Format] = {}
        for target in targets:
            allowed = restrictions.formats(target)
            if allowed is not None and not allowed:
                continue
            if target in inner:
                options = allowed or _any_format(target.shape[1])
                self.options[target] = [each for each in options if not is_plain or is_plain_format(each)]
            else:
                self.outer[target] = _outer_format(8 if target.is_side_table else embedding_bits, allowed, format)
        if not self.options:
            raise ModelError(
                f"This model has no linear layer or embedding with {UNIT} or more inputs. Keep its floats."
            )
        fused = [[each for each in group if each in self.options] for group in restrictions.together]
        alone = self.options.keys() - {target for group in fused for target in group}
        self._groups = [group for group in fused if group] + [[target] for target in self.options if target in alone]
        self._sizes = [self._common_sizes(group) for group in self._groups]
        count = sum(target.param.numel() for target in self.options)
        self._bytes = math.floor(min(bits, 1024) * count / 8 + 1e-6)
        if (least := sum(min(sizes.values()) for sizes in self._sizes)) > self._bytes:
            raise ConfigError(
                f"{bits:g} bits a weight are too few: the narrowest codes that this method and format have take "
                f"{math.ceil(8e4 * least / count) / 1e4:g} with their scales. Allow at least that."
            )

    def _common_sizes(self, group: Sequence[Target]) -> dict[Format, int]:
        common = [format for format in self.options[group[0]] if all(format in self.options[each] for each in group)]
        return {format: sum(size_of(target, format) for target in group) for format in common}

    def plain(self) -> dict[Target, Format]:
        """The widest codes that fit all matrices, in groups of 32; if none do, the smallest format of each."""
        for format in sorted(filter(is_plain_format, self._sizes[0]), key=lambda each: -each.bits):
            if sum(sizes.get(format, math.inf) for sizes in self._sizes) <= self._bytes:
                return dict.fromkeys(self.options, format)
        smallest = (min(sizes, key=sizes.__getitem__) for sizes in self._sizes)
        return {target: format for group, format in zip(self._groups, smallest, strict=True) for target in group}

    def spend(self, damages: Mapping[Target, Mapping[Format, float]]) -> dict[Target, Format]:
        """A matrix that was not measured may matter to other inputs, so it gets what plain rounding gives it."""
        plain, items = self.plain(), []
        for group, sizes in zip(self._groups, self._sizes, strict=True):
            if all(target in damages for target in group):
                items.append({f: (size, sum(damages[t].get(f, math.inf) for t in group)) for f, size in sizes.items()})
            else:
                items.append({plain[group[0]]: (sizes[plain[group[0]]], 0.0)})
        items = [{format: option for format, option in item.items() if option[1] < math.inf} for item in items]
        chosen = allocate([list(item.values()) for item in items], self._bytes)
        formats = (list(item)[index] for item, index in zip(items, chosen, strict=True))
        return {target: format for group, format in zip(self._groups, formats, strict=True) for target in group}


def _any_format(inputs: int) -> list[Format]:
    """Longer groups save bits for the codes, and there a zero point costs little. They should divide the row."""
    units = -(-inputs // UNIT)
    middle, long = (usual * UNIT if units % usual == 0 or units % 3 else usual * 24 for usual in (4, 8))
    kinds = [(32, True), (64, True), (middle, True), (middle, False), (long, False)]
    kinds = list(dict.fromkeys((min(size, units * UNIT), symmetric) for size, symmetric in kinds))
    return [Format(bits, size, symmetric) for bits in _WIDTHS for size, symmetric in kinds]


def _outer_format(bits: int, allowed: Sequence[Format] | None, format: str) -> Format:
    if allowed is not None and Format(bits) not in allowed:
        widths = ", ".join(map(str, sorted({each.bits for each in allowed})))
        raise ConfigError(f"The format {format} has no {bits}-bit codes for the embedding. Choose one of {widths}.")
    return Format(bits)
