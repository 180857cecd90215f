"""The formats that each matrix may have, and the choice among them."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise

import torch
from torch import nn

from shardwise.errors import ConfigError, ModelError
from shardwise.formats import UNIT, Format
from shardwise.quant.accounting import size_of
from shardwise.quant.contents import in_blocks, is_plain_format
from shardwise.quant.restrictions import Restrict
from shardwise.quant.targets import Target, usual_targets

_WIDTHS = range(2, 9)
Option = tuple[int, float]  # its cost and its damage

_MOST_STATES = 4096


class Budget:
    """Looks at no value, so the model may be on meta. Raises if nothing fits."""

    def __init__(
        self, model: nn.Module, bits: float, restrict: Restrict, embedding_bits: int | None, is_plain: bool
    ) -> None:
        targets = usual_targets(model)
        restrictions, inner = restrict(model, targets), set(in_blocks(model, targets))
        self.rounds_inputs = restrictions.rounds_inputs
        self.options: dict[Target, list[Format]] = {}  # of the matrices that the budget is about
        self.outer: dict[Target, Format] = {}  # what plain rounding gives the others
        self.tables: dict[Target, list[Format]] = {}  # the options of those others that are rounded by curvature
        for target in targets:
            allowed = restrictions.formats(target)
            if allowed is not None and not allowed:
                continue
            if target in inner:
                options = allowed or _any_format(target.shape[1])
                self.options[target] = [each for each in options if not is_plain or is_plain_format(each)]
            else:
                width = 8 if target.is_side_table else embedding_bits or 8
                self.outer[target] = _outer_format(width, allowed, restrictions.format)
                is_free = restrictions.mixes_tables and embedding_bits is None
                if not is_plain and not target.is_side_table and (is_free or width < 8):
                    self.tables[target] = [each for each in allowed or [Format(width)] if is_free or each.bits == width]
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
        """Under the highest limit that fits. If none does, the smallest format of each matrix."""
        limits = sorted({each.bits_per_weight for sizes in self._sizes for each in sizes}, reverse=True)
        for formats in map(self.plain_up_to, limits):
            if sum(size_of(target, format) for target, format in formats.items()) <= self._bytes:
                return formats
        return self.plain_up_to(0)

    def plain_up_to(self, limit: float) -> dict[Target, Format]:
        """Each matrix's widest plain format of at most so many bits a weight, or else its smallest."""
        chosen = (_widest(sizes, limit) for sizes in self._sizes)
        return {target: format for group, format in zip(self._groups, chosen, strict=True) for target in group}

    def spend(self, damages: Mapping[Target, Mapping[Format, float]]) -> dict[Target, Format]:
        """A matrix that was not measured may matter to other inputs, so it gets what plain rounding gives it.

        The tables are outside the budget. They buy bytes for as long as one does more good than in the blocks.
        """
        plain, items = self.plain(), []
        for group, sizes in zip(self._groups, self._sizes, strict=True):
            if all(target in damages for target in group):
                items.append({f: (size, sum(damages[t].get(f, math.inf) for t in group)) for f, size in sizes.items()})
            else:
                items.append({plain[group[0]]: (sizes[plain[group[0]]], 0.0)})
        items = [{format: option for format, option in item.items() if option[1] < math.inf} for item in items]
        chosen = allocate(options := [list(item.values()) for item in items], self._bytes)
        formats = (list(item)[index] for item, index in zip(items, chosen, strict=True))
        inner = {target: format for group, format in zip(self._groups, formats, strict=True) for target in group}
        price = _greedy(options, self._bytes)[1]
        tables = {target: _best_at(price, target, damages[target]) for target in self.tables if target in damages}
        return self.outer | tables | inner


def _best_at(price: float, target: Target, damages: Mapping[Format, float]) -> Format:
    return min(damages, key=lambda format: damages[format] + price * size_of(target, format))


def _widest(sizes: Mapping[Format, int], limit: float) -> Format:
    within = [each for each in sizes if is_plain_format(each) and each.bits_per_weight <= limit]
    return max(within, key=sizes.__getitem__, default=min(sizes, key=sizes.__getitem__))


def _any_format(inputs: int) -> list[Format]:
    """Longer groups save bits for the codes, and there a zero point costs little. They should divide the row."""
    units = -(-inputs // UNIT)
    middle, long = (usual * UNIT if units % usual == 0 or units % 3 else usual * 24 for usual in (4, 8))
    kinds = [(32, True), (64, True), (middle, True), (middle, False), (long, False)]
    kinds = list(dict.fromkeys((min(size, units * UNIT), symmetric) for size, symmetric in kinds))
    return [Format(bits, size, symmetric) for bits in _WIDTHS for size, symmetric in kinds]


def _outer_format(bits: int, allowed: Sequence[Format] | None, format: str) -> Format:
    fitting = [each for each in allowed or [Format(bits)] if each.bits == bits and is_plain_format(each)]
    if not fitting:
        widths = ", ".join(map(str, sorted({each.bits for each in allowed or ()})))
        raise ConfigError(f"The format {format} has no {bits}-bit codes for the embedding. Choose one of {widths}.")
    return fitting[0]


def allocate(items: Sequence[Sequence[Option]], budget: int) -> list[int]:
    """The index of each item's option. The cheapest options must fit.

    At the price of a byte where the budget just runs out, each option is worse than its item's best by some regret. A
    better answer than the greedy one has less regret in all than the gap between that and the relaxed bound, which
    leaves few partial answers to carry along. The result is exact unless more than `_MOST_STATES` remain.
    """
    greedy, price = _greedy(items, budget)
    if price == 0:
        return greedy
    priced = [[damage + price * cost for cost, damage in options] for options in items]
    to_beat = sum(options[index][1] for options, index in zip(items, greedy, strict=True))
    gap = to_beat - (sum(map(min, priced)) - price * budget)
    costs, damages = torch.zeros(1, dtype=torch.int64), torch.zeros(1, dtype=torch.float64)
    floor, room, trail = 0.0, budget - sum(min(options)[0] for options in items), []
    for options, values in zip(items, priced, strict=True):
        floor, room = floor + min(values), room + min(options)[0]
        costs = (costs[:, None] + costs.new_tensor([cost for cost, _ in options])).flatten()
        damages = (damages[:, None] + damages.new_tensor([damage for _, damage in options])).flatten()
        regrets = damages + price * costs.double() - floor
        kept = ((regrets <= gap) & (costs <= room)).nonzero()[:, 0]
        if not len(kept):
            return greedy
        kept = kept[costs[kept].argsort(stable=True)]
        least = damages[kept].cummin(0).values
        kept = kept[torch.cat([least.new_ones(1, dtype=torch.bool), least[1:] < least[:-1]])]
        kept = kept[regrets[kept].argsort(stable=True)[:_MOST_STATES]]
        costs, damages = costs[kept], damages[kept]
        trail.append(kept)
    state, chosen = int(damages.argmin()), []
    if damages[state] >= to_beat:
        return greedy
    for options, kept in zip(reversed(items), reversed(trail), strict=True):
        state, index = divmod(int(kept[state]), len(options))
        chosen.append(index)
    return chosen[::-1]


def _greedy(items: Sequence[Sequence[Option]], budget: int) -> tuple[list[int], float]:
    """Buys the best bargains first. The price is that of the first which does not fit, and 0 if all do."""
    hulls = [_lower_hull(options) for options in items]
    chosen = [hull[0] for hull in hulls]
    room = budget - sum(options[index][0] for options, index in zip(items, chosen, strict=True))
    steps = [
        (_bargain(options[start], options[end]), item, start, end)
        for item, (options, hull) in enumerate(zip(items, hulls, strict=True))
        for start, end in pairwise(hull)
    ]
    price = 0.0
    for bargain, item, start, end in sorted(steps, key=lambda step: -step[0]):
        more = items[item][end][0] - items[item][start][0]
        if chosen[item] == start and more <= room:
            chosen[item], room = end, room - more
        else:
            price = price or bargain
    return chosen, price


def _lower_hull(options: Sequence[Option]) -> list[int]:
    """From the cheapest option on, those that are the best at some price."""
    hull: list[int] = []
    for index in sorted(range(len(options)), key=options.__getitem__):
        option = options[index]
        if hull and option[1] >= options[hull[-1]][1]:
            continue
        while len(hull) > 1 and _bargain(options[hull[-2]], options[hull[-1]]) <= _bargain(options[hull[-1]], option):
            hull.pop()
        hull.append(index)
    return hull


def _bargain(cheaper: Option, dearer: Option) -> float:
    return (cheaper[1] - dearer[1]) / (dearer[0] - cheaper[0])
