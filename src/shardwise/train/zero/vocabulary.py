"""Gradients of the embedding and the output layer that need no memory of their own.

These weights are a language model's largest, and their gradients come when the activations are at their peak. So a
gradient is written into a buffer that is kept for it, or at stage 3 over the gathered weight once that has served. For
a tied weight the output layer hands its gradient to the lookup, which adds its few rows in place. This is for CPUs,
where fresh memory is slow; a GPU's allocator reuses its own, and does not add rows repeatably.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.functional import embedding, linear
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from shardwise.torch_internals import backward_id, in_forward_ad, is_transformed, parameters_of, will_run
from shardwise.train.zero.params import ShardedParam, Unit

_EMBEDDING = inspect.signature(embedding)


@dataclass
class Table:
    sharded: ShardedParam
    spare: Callable[[ShardedParam], torch.Tensor]  # an uninitialized tensor like the whole weight
    last_lookup: weakref.ref[Any] | None = None  # its node in the graph


def larger_than_blocks(units: Collection[Unit], blocks: Collection[str]) -> list[ShardedParam]:
    sizes = (sum(sharded.numel for sharded in unit.params) for unit in units if unit.name in blocks)
    largest = max(sizes, default=torch.inf)
    return [sharded for unit in units for sharded in unit.params if sharded.numel > largest and not sharded.is_expert]


def hook_tables(
    model: nn.Module, blocks: Collection[str], units: Sequence[Unit], spare: Callable[[ShardedParam], torch.Tensor]
) -> list[RemovableHandle]:
    """Takes on the trained embeddings and linear layers whose weight is larger than any block."""
    large = (sharded for sharded in larger_than_blocks(units, blocks) if sharded.trained)
    tables = {id(sharded.param): Table(sharded, spare) for sharded in large if sharded.dtype.is_floating_point}
    handles = []
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.Linear) and id(parameters_of(module).get("weight")) in tables:
            modes: list[_LeanGradients] = []
            enter = _Hook(_enter, tables[id(module.weight)], modes)
            handles.append(module.register_forward_pre_hook(enter))
            handles.append(module.register_forward_hook(_Hook(_leave, modes), prepend=True, always_call=True))
    return handles


class _Hook:
    """Does nothing in compiled code, nor in a copy or a pickle of the model."""

    def __init__(self, action: Callable[..., None] | None = None, *arguments: Any) -> None:
        self._action, self._arguments = action, arguments

    def __call__(self, module: nn.Module, *_: Any) -> None:
        if not torch.compiler.is_compiling() and self._action is not None:
            self._action(module, *self._arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()


def _enter(module: Any, table: Table, modes: list[_LeanGradients]) -> None:
    plain = not is_transformed() and not in_forward_ad() and not torch.is_autocast_enabled("cpu")
    if plain and torch.is_grad_enabled() and module.weight.requires_grad:
        modes.append(_LeanGradients(module, table).__enter__())


def _leave(_: nn.Module, modes: list[_LeanGradients]) -> None:
    if modes:
        modes.pop().__exit__(None, None, None)


class _LeanGradients(TorchFunctionMode):
    """Active while a layer runs whose weight is the whole value of `table`."""

    def __init__(self, layer: nn.Module, table: Table) -> None:
        super().__init__()
        self._layer, self._table = layer, table

    def _is_table(self, weight: torch.Tensor) -> bool:
        sharded = self._table.sharded
        return weight is self._layer.weight and weight.shape == sharded.shape and weight.dtype == sharded.dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is linear and len(args) == 3 and self._is_table(args[1]) and _is_dense(args[0]):
            return _Project.apply(*args, self._table)
        if func is embedding:
            given = _EMBEDDING.bind(*args, **kwargs).arguments
            ids, padding = given["input"], given.get("padding_idx")
            unusual = given.get("max_norm") is not None or given.get("scale_grad_by_freq") or given.get("sparse")
            if self._is_table(given["weight"]) and _is_dense(ids) and not unusual and (padding or 0) >= 0:
                return _Lookup.apply(given["weight"], ids, -1 if padding is None else padding, self._table)
        return func(*args, **kwargs)


def _is_dense(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_nested


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, table: Table) -> Any:
        ctx.save_for_backward(x, weight)
        ctx.table, ctx.lookup = table, table.last_lookup
        return linear(x, weight, bias).detach()  # not a view, or the model could not change it in place

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows, inputs = grad.reshape(-1, weight.shape[0]), x.reshape(-1, weight.shape[1])
        x_grad = grad @ weight if ctx.needs_input_grad[0] else None
        bias_grad = rows.sum(0) if ctx.needs_input_grad[2] else None
        del weight  # which frees its buffer
        if torch.is_grad_enabled():
            return x_grad, rows.T @ inputs, bias_grad, None
        weight_grad = torch.mm(rows.T, inputs, out=ctx.table.spare(ctx.table.sharded))
        lookup, task = ctx.lookup and ctx.lookup(), backward_id()
        if lookup is None or lookup.settled_in == task or not will_run(lookup):
            return x_grad, weight_grad, bias_grad, None
        lookup.settled_in, lookup.handed = task, weight_grad
        return x_grad, None, bias_grad, None


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor, ids: torch.Tensor, padding: int, table: Table) -> torch.Tensor:
        ctx.save_for_backward(ids)
        ctx.padding, ctx.table, table.last_lookup = padding, table, weakref.ref(ctx)
        ctx.handed = ctx.settled_in = None  # the latter: the last pass in which it ran or was handed a gradient
        return embedding(ids, weight).detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        sharded, task = ctx.table.sharded, backward_id()
        handed = ctx.handed if ctx.settled_in == task else None
        ctx.settled_in, ctx.handed = task, None
        sparse = not torch.is_grad_enabled()  # a sparse gradient has no derivative
        result = torch.ops.aten.embedding_backward(
            grad, *ctx.saved_tensors, sharded.shape[0], ctx.padding, False, sparse
        )
        if sparse:
            result = (ctx.table.spare(sharded).zero_() if handed is None else handed).add_(result)
        return result, None, None, None
