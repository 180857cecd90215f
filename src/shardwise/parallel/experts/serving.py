"""For inference, where the ranks of a group have one batch: each computes its own experts' part, and they add up."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from shardwise.comm import Group
from shardwise.comm.functional import all_reduce
from shardwise.nn.stacks import is_stacked
from shardwise.parallel.experts.exchange import Exchange
from shardwise.parallel.experts.layers import adapters_of
from shardwise.parallel.experts.stacked import StackedExperts
from shardwise.parallel.tensor_parallel import TensorParallel


def split_experts(model: nn.Module, split: TensorParallel, group: Group) -> None:
    """Adds the stacked experts to what `split` cuts, unless there are fewer of them than ranks."""
    modules = dict(model.named_modules()) if group.size > 1 else {}
    for name, module in modules.items():
        if is_stacked(module) and (count := len(module.get_parameter("down_proj"))) >= group.size:
            layer = StackedExperts(module, _InPlace(name, count, group), list(adapters_of(name, modules)))
            split.add(name, layer.cuts(), functools.partial(_install, layer))


def _install(layer: StackedExperts) -> None:
    for module, around in layer.forwards():
        run = functools.partial(around, module.forward)
        vars(module)["forward"] = (
            functools.partial(_summed, run, layer.exchange.group) if module is layer.module else run
        )


def _summed(forward: Callable[..., Tensor], group: Group, /, *args: Any, **kwargs: Any) -> Tensor:
    return all_reduce(forward(*args, **kwargs), group)


class _InPlace(Exchange):
    def route(self, counts: Tensor, rows: int, training: bool, needs_grad: Sequence[bool] = ()) -> Any:
        return _OwnRows(counts.tolist(), self.own)


class _OwnRows:
    def __init__(self, counts: list[int], own: slice) -> None:
        self.counts, self._before, self._after = counts[own], sum(counts[: own.start]), sum(counts[own.stop :])

    def dispatch(self, rows: Tensor) -> Tensor:
        return rows[self._before : len(rows) - self._after]

    def combine(self, rows: Tensor) -> Tensor:
        return nn.functional.pad(rows, (0, 0, self._before, self._after))
