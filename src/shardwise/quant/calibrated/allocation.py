"""Chooses one option for each item so that the total damage is least within a budget: a multiple-choice knapsack."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import torch

Option = tuple[int, float]  # its cost and its damage

_MOST_STATES = 4096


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
