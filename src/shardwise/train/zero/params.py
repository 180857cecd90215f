"""What a rank keeps of each parameter, and the units in which parameters move.

A parameter has a *whole* value, which the model computes with, in the compute dtype. Under tensor parallelism that is
this rank's cut of the *logical* tensor. A rank's *own* rows are its share of the whole value under ZeRO's cut. The
*kept* part is what the rank updates: its own rows, or at stage 0 all of them.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import nn

from shardwise.comm import Mesh
from shardwise.comm.transports.base import Gather
from shardwise.errors import UsageError
from shardwise.kernels import adopt_edits, wide_dtype
from shardwise.layout import Cut, Layout, Shape
from shardwise.materialize.precision import cast_dtypes
from shardwise.nn.packed_base import packing_of
from shardwise.parallel.tensor_parallel import Split
from shardwise.train.offload.borrowing import Stored, editing


def reshaped(name: str) -> UsageError:
    return UsageError(
        f"{name} cannot change its shape, dtype or device under an engine. Change the model before initialize, and "
        "choose the precision in the config."
    )


class Rounding(Protocol):
    """How a parameter's `working` was last derived from its `precise`, if by more than a cast."""

    def adopt_edits(self, edited: torch.Tensor) -> None:
        """Where this kept part is not what was derived, `precise` becomes it. Not collective."""


class ShardedParam:
    working: torch.Tensor  # the kept part in the compute dtype; below stage 3, a view of the parameter
    grad: torch.Tensor  # the kept part of the reduced gradient; only a trained parameter has one

    def __init__(
        self, name: str, param: nn.Parameter, unit: Unit, dtype: torch.dtype, mesh: Mesh, stage: int, cut: Cut | None
    ) -> None:
        self.name, self.param, self.unit, self.dtype = name, param, unit, dtype
        self.leaf = param  # has the whole value's shape, and gets its gradient; of a cut weight, a tensor of our own
        self.coord, self.group = mesh.coord, mesh.group
        self.plain_shape, self.packing = tuple(param.shape), packing_of(param)
        shape = self.plain_shape
        if self.packing is not None:
            shape, cut, self.dtype = self.packing.packed_shape, self.packing.packed_cut(name, cut), torch.uint8
        self.layout = Layout(shape, mesh.data_size, stage > 0, mesh.tensor_size, cut, mesh.replicas.size)
        self.shape = self.layout.local_shape(mesh.coord)
        self.numel = math.prod(self.shape)
        # A scalar is kept as one row, which also tells its elementwise optimizer state from a step count.
        self.kept_shape = self.layout.shard_shape(mesh.coord) or (1,)
        by_rows, row = replace(self.layout, sharded=True), math.prod(self.shape[1:])
        self.chunk = by_rows.rows(mesh.coord._replace(data=0))[1] * row
        self._own = slice(*(bound * row for bound in by_rows.rows(mesh.coord)))
        self._own_shape, self._own_pieces = by_rows.shard_shape(mesh.coord), by_rows.pieces(mesh.coord)
        self.master: torch.Tensor | None = None  # the kept part in fp32, `working` itself if that is; None if frozen
        self.rounding: Rounding | None = None  # set before placement, for a weight that trains quantized
        self.unrounded: torch.Tensor | None = None  # in place of a master, if such a weight is frozen

    @property
    def trained(self) -> bool:
        return self.master is not None

    @property
    def leaves(self) -> tuple[nn.Parameter, ...]:
        """Where autograd may put its gradient."""
        return (self.param,) if self.leaf is self.param else (self.param, self.leaf)

    @property
    def is_partitioned(self) -> bool:
        """Whether the kept part is less than the logical tensor on some rank."""
        return self.layout.cut is not None or (self.layout.sharded and self.layout.shard_size > 1)

    @property
    def precise(self) -> torch.Tensor:
        if self.master is not None:
            return self.master
        return self.working if self.unrounded is None else self.unrounded

    @property
    def needs_separate_master(self) -> bool:
        return wide_dtype(self.dtype) != self.dtype or self.rounding is not None

    def kept_of(self, whole: torch.Tensor) -> torch.Tensor:
        flat = whole.reshape(-1)
        return (flat[self._own] if self.layout.sharded else flat).view(self.kept_shape)

    def own_of(self, kept: torch.Tensor) -> torch.Tensor:
        return kept if self.layout.sharded else kept.view(-1)[self._own]

    def counted_of(self, kept: torch.Tensor) -> list[torch.Tensor]:
        """What this rank adds to a sum over the logical tensor, in which no replica may count twice."""
        own = self.own_of(kept)
        if all(piece.primary for piece in self._own_pieces):
            return [own]
        own = own.view(self._own_shape)
        return [own[piece.local.slices].contiguous() for piece in self._own_pieces if piece.primary]

    def whole_of(self, logical: torch.Tensor) -> torch.Tensor:
        cut = self.layout.cut
        return logical if cut is None else self.group.own(logical.detach(), cut, cut.dim)

    def logical_of(self, whole: torch.Tensor) -> torch.Tensor:
        """Collective."""
        cut = self.layout.cut
        return whole if cut is None else self.group.join(whole, cut, cut.dim)

    def gather_into(self, whole: torch.Tensor, kept: torch.Tensor) -> Gather:
        return Gather(self.own_of(kept), whole, self.chunk)

    def check_like(self, values: torch.Tensor, shape: Shape, dtype: torch.dtype | None = None) -> None:
        if (tuple(values.shape), values.dtype, values.device) != (shape, dtype or self.dtype, self.working.device):
            raise reshaped(self.name)

    @torch.no_grad()
    def adopt(self, whole: torch.Tensor) -> None:
        """Takes over a user's edit of the whole value. What it left alone keeps its fp32 precision."""
        edited = self.kept_of(whole)
        self.keep_edits(edited)
        self.working.copy_(edited)

    def keep_edits(self, edited: torch.Tensor) -> None:
        """Carries over to `precise` what differs in `edited`, a kept part, from the values that the engine wrote."""
        if self.rounding is not None:
            self.rounding.adopt_edits(edited)
        elif self.trained and self.needs_separate_master:
            if isinstance(self.precise, Stored) and torch.equal(self.precise.to(self.dtype), edited):
                return  # a write would have to wait for a save in the background
            with editing(self.precise) as master:
                adopt_edits(master, edited)


@dataclass(eq=False)
class Unit:
    """Parameters that are gathered together, and whose gradients are reduced together."""

    name: str
    number: int = -1  # the same on every rank, and unique among the job's engines
    params: list[ShardedParam] = field(default_factory=list)
    trained: list[ShardedParam] = field(default_factory=list)


def make_units(
    model: nn.Module, blocks: Mapping[str, nn.Module], dtype: torch.dtype | None, mesh: Mesh, stage: int, split: Split
) -> list[Unit]:
    """One unit for each block, and one for each other module with parameters. A tied weight is its first owner's."""
    units: dict[str, Unit] = {}
    dtypes = cast_dtypes(model, dtype)
    for name, param in model.named_parameters():
        owners = list(enclosing_names(name))
        home = next((owner for owner in owners if owner in blocks), owners[-1])
        unit = units.setdefault(home, Unit(home))
        unit.params.append(ShardedParam(name, param, unit, dtypes[name], mesh, stage, split.cut_of(param)))
    return list(units.values())


def enclosing_names(name: str) -> Iterable[str]:
    """The names of the modules around `name`, from the model itself inwards."""
    parts = name.split(".")
    return (".".join(parts[:length]) for length in range(len(parts)))
