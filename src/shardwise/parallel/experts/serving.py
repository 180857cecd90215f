"""For inference, where the ranks of a group have one batch: each computes its own experts' part, and they add up."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from shardwise.comm import Group
from shardwise.comm.functional import all_reduce
from shardwise.nn.quantized_weight import QuantizedWeight
from shardwise.parallel.experts.exchange import Exchange
from shardwise.parallel.experts.layers import adapters_of
from shardwise.parallel.experts.stacked import StackedExperts
from shardwise.parallel.tensor_parallel import TensorParallel
from shardwise.policy.stacks import is_stacked


def split_experts(model: nn.Module, split: TensorParallel, group: Group) -> None:
    """Adds the stacked experts to what `split` cuts, unless there are fewer of them than ranks."""
    modules = dict(model.named_modules()) if group.size > 1 else {}
    for name, module in modules.items():
        if is_stacked(module) and (count := len(module.get_parameter("down_proj"))) >= group.size:
            layer = StackedExperts(module, _InPlace(name, count, group), list(adapters_of(name, modules)))
            split.add(name, layer.cuts(), functools.partial(_install, layer))


def run_adapters_apart(model: nn.Module, group: Group) -> None:
    """Of packed experts that are not split. PEFT would add an adapter to their weights for each call."""
    modules = dict(model.named_modules())
    for name, module in modules.items():
        is_packed = is_stacked(module) and any(isinstance(each, QuantizedWeight) for each in module.parameters())
        if is_packed and "forward" not in vars(module) and (adapters := list(adapters_of(name, modules))):
            exchange = _InPlace(name, count := len(module.get_parameter("down_proj")), group)
            exchange.own = slice(0, count)
            _install(StackedExperts(module, exchange, adapters), is_split=False)


def _install(layer: StackedExperts, is_split: bool = True) -> None:
    for module, around in layer.forwards():
        run = functools.partial(around, module.forward)
        vars(module)["forward"] = (
            functools.partial(_summed, run, layer.exchange.group) if is_split and module is layer.module else run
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
