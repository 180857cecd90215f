"""A model as its first rank holds it, made of fake tensors. That rank gets whatever an uneven cut leaves over."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from shardwise.layout import Layout, MeshShape, Shape
from shardwise.materialize.precision import cast_dtypes
from shardwise.nn.packed_base import install_packed, packing_of
from shardwise.parallel.agreement import CallCheck
from shardwise.parallel.tensor_parallel import TensorParallel
from shardwise.policy import find_blocks, make_plan
from shardwise.policy.plan import Plan
from shardwise.recipes.plan.tensor_ranks import CountingGroup
from shardwise.torch_internals import FakeTensorMode, buffers_of, parameters_of
from shardwise.train.zero.params import enclosing_names


@dataclass(frozen=True)
class Weight:
    shape: Shape  # of this tensor rank's cut
    dtype: torch.dtype
    trained: bool
    logical_elements: int

    def elements(self, ranks: int = 1) -> int:
        """In the first of `ranks` shards."""
        rows, *rest = self.shape or (1,)
        return -(-rows // ranks) * math.prod(rest)


@dataclass(frozen=True)
class Unit:
    """Weights that move together."""

    weights: tuple[Weight, ...]
    is_block: bool

    def size(self, ranks: int = 1, trained_only: bool = False) -> int:
        """Bytes in the compute dtype."""
        return sum(w.elements(ranks) * w.dtype.itemsize for w in self.weights if w.trained or not trained_only)

    def trained_elements(self, ranks: int = 1) -> int:
        return sum(weight.elements(ranks) for weight in self.weights if weight.trained)


class Share:
    """Takes over `model`, which is on meta, and splits it as `initialize` would."""

    def __init__(self, model: Any, tensor_size: int, dtype: torch.dtype) -> None:
        self.model, self.dtype, self.group = model, dtype, CountingGroup(tensor_size)
        self.blocks = find_blocks(model)
        self.fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
        split = TensorParallel(model, make_plan(model, tensor_size) if tensor_size > 1 else Plan(1), self.group)
        members, weights, dtypes = defaultdict(list), {}, cast_dtypes(model, dtype)
        for name, param in model.named_parameters():
            owners = list(enclosing_names(name))
            weights[id(param)] = weight = self._weight_of(name, param, dtypes[name], split)
            members[next((owner for owner in owners if owner in self.blocks), owners[-1])].append(weight)
        self.units = [Unit(tuple(each), name in self.blocks) for name, each in members.items()]
        self.distinct_units = Counter(self.units)
        self.has_adapter = hasattr(model, "peft_config")
        self.table_size = self._table_size()
        self.buffer_bytes = sum(buffer.nbytes for buffer in model.buffers())
        self.kinds = self._group_blocks()
        self._make_fake(weights)
        split.install()
        install_packed(model)
        for module in model.modules():  # there are no other ranks to compare inputs with
            for key in [key for key, hook in module._forward_pre_hooks.items() if isinstance(hook, CallCheck)]:
                del module._forward_pre_hooks[key]

    def size(self, ranks: int = 1, blocks_only: bool = False, trained_only: bool = False) -> int:
        """Bytes of the weights in the compute dtype, in the first of `ranks` shards."""
        return sum(count * unit.size(ranks, trained_only) for unit, count in self._units(blocks_only))

    def largest(self, blocks_only: bool = False, trained_only: bool = False) -> int:
        return max((unit.size(1, trained_only) for unit, _ in self._units(blocks_only)), default=0)

    def trained_elements(self, ranks: int) -> int:
        return sum(count * unit.trained_elements(ranks) for unit, count in self._units())

    def _units(self, blocks_only: bool = False) -> Iterator[tuple[Unit, int]]:
        return (item for item in self.distinct_units.items() if item[0].is_block or not blocks_only)

    def _table_size(self) -> int:
        """Bytes of the largest trained weight, if it outgrows every block. A CPU rank keeps room for its gradient."""
        size = max(w.elements() * w.dtype.itemsize * w.trained for unit in self.distinct_units for w in unit.weights)
        return size if size > self.largest(blocks_only=True) else 0

    def _weight_of(self, name: str, param: nn.Parameter, dtype: torch.dtype, split: TensorParallel) -> Weight:
        shape, cut = tuple(param.shape), split.cut_of(param)
        if (packing := packing_of(param)) is not None:
            shape, cut, dtype = packing.packed_shape, packing.packed_cut(name, cut), torch.uint8
        local = Layout.of(shape, MeshShape.of(tensor=self.group.size), cut).shard_shape(0)
        return Weight(local, dtype, param.requires_grad, param.numel())

    def _group_blocks(self) -> list[dict[nn.Module, int]]:
        """The blocks that are built alike, each with the number that it stands for: the second, for all inner ones."""
        # A kind of attention shows only in the config.
        layer_types = getattr(self.model.config.get_text_config(), "layer_types", None) or ()
        kinds = defaultdict(list)
        for index, block in enumerate(self.blocks.values()):
            params = [(name, param.shape, param.requires_grad) for name, param in block.named_parameters()]
            kinds[type(block), *params, *layer_types[index : index + 1]].append(block)
        return [
            dict.fromkeys(blocks, 0) | dict.fromkeys(blocks[1:2], len(blocks) - 2) | {blocks[0]: 1, blocks[-1]: 1}
            for blocks in kinds.values()
        ]

    def _make_fake(self, weights: dict[int, Weight]) -> None:
        """A tied weight becomes two, whose gradients autograd would add out of place only because they are fake."""
        self.ties: dict[int, list[nn.Parameter]] = defaultdict(list)
        idle = {part for kind in self.kinds for block, count in kind.items() if not count for part in block.modules()}
        with self.fake_mode:
            for module in (module for module in self.model.modules() if module not in idle):
                for key, param in parameters_of(module).items():
                    if param is not None:
                        weight = weights[id(param)]
                        fake = nn.Parameter(torch.empty(weight.shape, dtype=weight.dtype), weight.trained)
                        vars(fake).update(vars(param))
                        self.ties[id(weight)].append(fake)
                        parameters_of(module)[key] = fake
                held: Any
                for held in buffers_of(module), vars(module):
                    for key, value in held.items():
                        if isinstance(value, torch.Tensor):
                            dtype = self.dtype if value.is_floating_point() else value.dtype
                            held[key] = torch.empty(value.shape, dtype=dtype)
