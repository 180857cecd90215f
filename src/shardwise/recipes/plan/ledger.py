"""Notes each allocation and release while a model runs on fake tensors."""

import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from shardwise.errors import ConfigError
from shardwise.layout import Axes
from shardwise.parallel.experts.grouped import OUTER_PRODUCT, PRODUCT
from shardwise.torch_internals import (
    DataDependentOutputException,
    TorchDispatchMode,
    grouped_product_operator,
    storage_address,
    tree_leaves,
)

_GROUPED_PRODUCT = grouped_product_operator()
_MOST_EVENTS = 50_000  # a transformer has a few thousand, at any length


@dataclass(eq=False)
class Allocation:
    size: int
    made_by: Any
    times: int  # how often the whole model makes one like it
    copies: int = 1  # how many of those are held together
    is_gradient: bool = False  # of a weight
    freed: bool = False


class Ledger(TorchDispatchMode):
    """Goes over a fake tensor mode."""

    def __init__(self) -> None:
        super().__init__()
        self.events: list[tuple[Allocation, int]] = []  # with 1 where it is made, and -1 where it is freed
        self.repeats = 1  # how many of the model's blocks the running one stands for
        self.operations = 0  # floating-point ones, in matrix products
        self.sent = Counter[str]()  # bytes, to the other ranks along each axis
        self._live: dict[int, Allocation] = {}
        self._last_operator: Any = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim":
            return func(*args, **kwargs)
        if len(self.events) > _MOST_EVENTS:
            raise ConfigError("This model loops over its tokens, so rows this long cannot be traced. Lower --seq-len.")
        try:
            result = _grouped_product(*args, **kwargs) if func is _GROUPED_PRODUCT else func(*args, **kwargs)
        except DataDependentOutputException:
            # There are no values. A check that all is well passes, and no special case (a dropped layer) applies.
            return args[0].dtype == torch.bool and self._last_operator is torch.ops.aten.all
        self._last_operator = operator = func.overloadpacket
        if operator in flop_registry:
            self.operations += self.repeats * flop_registry[operator](*args, **kwargs, out_val=result)
        elif func in (_GROUPED_PRODUCT, PRODUCT, OUTER_PRODUCT):  # each number on the left meets one row of the result
            self.operations += self.repeats * 2 * args[0].numel() * result.shape[-1]
        if not func.is_view:
            given = {storage_address(leaf) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)}
            for leaf in tree_leaves(result):
                if isinstance(leaf, torch.Tensor) and storage_address(leaf) not in given:
                    self._note(leaf, operator)
        return result

    def made_since(self, start: int) -> Iterator[Allocation]:
        """Those that are still held."""
        return (allocation for allocation, _ in self.events[start:] if not allocation.freed)

    def note_sent(self, axes: Axes, size: int) -> None:
        self.sent[axes[-1]] += self.repeats * size

    def mark_gradient(self, tensor: torch.Tensor) -> None:
        if (allocation := self._live.get(storage_address(tensor))) is not None:
            allocation.is_gradient = True

    def _note(self, tensor: torch.Tensor, operator: Any) -> None:
        if (address := storage_address(tensor)) not in self._live:
            storage = tensor.untyped_storage()
            allocation = self._live[address] = Allocation(storage.nbytes(), operator, self.repeats)
            self.events.append((allocation, 1))
            weakref.finalize(storage, self._release, address).atexit = False

    def _release(self, address: int) -> None:
        allocation = self._live.pop(address)
        allocation.freed = True
        self.events.append((allocation, -1))


def _grouped_product(left: torch.Tensor, right: torch.Tensor, offs: Any = None, *_: Any, **__: Any) -> torch.Tensor:
    """The experts' product. Torch has its shape rule for bf16 alone."""
    groups = [len(offs)] if left.dim() == right.dim() == 2 else []
    return left.new_empty(*groups, *left.shape[:-1], right.shape[-1])
