"""How one layer's tokens get to their experts and back. None is dropped, and any count may be zero."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.comm import Group
from shardwise.comm.functional import all_to_all
from shardwise.layout import even_share
from shardwise.torch_internals import in_backward


class Exchange:
    """Of one layer. The first ranks hold the first experts."""

    def __init__(self, name: str, experts: int, group: Group) -> None:
        self.name, self.experts, self.group = name, experts, group
        self.spans = [slice(*even_share(experts, group.size, rank)) for rank in range(group.size)]
        self.own = self.spans[group.rank]
        self.load = [0] * experts  # the tokens that this rank has sent to each, in training

    def route(self, counts: Tensor, rows: int, training: bool, needs_grad: Sequence[bool] = ()) -> Trip:
        """Collective. `counts` say how many of the `rows` are for each expert, or -1 for one that is not called."""
        tag = zlib.crc32(f"{self.name} {training} {torch.is_grad_enabled()} {needs_grad}".encode(errors="replace"))
        table = self._table(counts, rows, tag)
        if training and torch.is_grad_enabled() and not in_backward():
            self.load = [total + max(0, count) for total, count in zip(self.load, table[self.group.rank], strict=True)]
        return Trip(self, table, hash((tag, *map(tuple, table))), counts.device)

    def _table(self, counts: Tensor, rows: int, tag: int) -> list[list[int]]:
        """Every rank's counts. The host waits for the device here."""
        if counts.untyped_storage().device.type == "meta":  # a dry run has no values, and takes the load as even
            shares = (even_share(rows, self.experts, expert) for expert in range(self.experts))
            return [[stop - start for start, stop in shares]] * self.group.size
        return (counts[None] if self.group.size == 1 else self.group.stack(counts, tag)).tolist()


class Trip:
    """Of one call. Rows leave a rank sorted by expert, and arrive sorted by expert and then by sender."""

    def __init__(self, exchange: Exchange, table: list[list[int]], tag: int, device: torch.device) -> None:
        self._group, self._tag, own = exchange.group, tag, exchange.own
        self.called = [max(column) >= 0 for column in zip(*table, strict=True)][own]
        table = [[max(0, count) for count in row] for row in table]
        self._sent = [sum(table[self._group.rank][span]) for span in exchange.spans]
        self._received = [sum(row[own]) for row in table]
        self.counts = [sum(column) for column in zip(*table, strict=True)][own]
        self._order = None
        if self._group.size > 1 and len(self.counts) > 1:
            arriving = torch.tensor([row[own] for row in table], device="cpu").to(device, non_blocking=True)
            experts = torch.arange(len(self.counts), device=device).repeat(len(table))
            self._order = Order(experts.repeat_interleave(arriving.flatten(), output_size=sum(self.counts)))

    def dispatch(self, rows: Tensor) -> Tensor:
        if self._group.size > 1:
            rows = all_to_all(rows, self._sent, self._received, self._group, self._tag)
        return rows if self._order is None else self._order.sort(rows)

    def combine(self, rows: Tensor) -> Tensor:
        rows = rows if self._order is None else self._order.unsort(rows)
        if self._group.size > 1:
            rows = all_to_all(rows, self._received, self._sent, self._group, self._tag + (1 << 8))
        return rows


class Order:
    """Sorts rows by their keys. The gradients are gathered too, where autograd would add them up in any order."""

    def __init__(self, keys: Tensor) -> None:
        self.places = keys.argsort(stable=True)
        self._inverse = torch.empty_like(self.places).scatter_(
            0, self.places, torch.arange(len(keys), device=keys.device)
        )

    def sort(self, rows: Tensor, repeats: int = 1) -> Tensor:
        """Each row has `repeats` keys."""
        return _Pick.apply(rows, self.places // repeats if repeats > 1 else self.places, self._inverse, repeats)

    def unsort(self, rows: Tensor) -> Tensor:
        return _Pick.apply(rows, self._inverse, self.places, 1)


class _Pick(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, places: Tensor, inverse: Tensor, repeats: int) -> Tensor:
        ctx.inverse, ctx.repeats = inverse, repeats
        return rows.index_select(0, places)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        grad = grad.index_select(0, ctx.inverse)
        return (
            grad.unflatten(0, (len(grad) // ctx.repeats, ctx.repeats)).sum(1) if ctx.repeats > 1 else grad,
            None,
            None,
            None,
        )
