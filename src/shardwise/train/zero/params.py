"""What a rank keeps of each parameter, and the units in which parameters move.

A parameter has a *whole* value, which the model computes with, in the compute dtype. Under tensor or expert
parallelism that is this rank's cut of the *logical* tensor. A rank's *own* rows are its share of the whole value under
ZeRO's cut. The *kept* part is what the rank updates: its own rows, or at stage 0 all of them.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

import torch
from torch import nn

from shardwise.comm import Mesh
from shardwise.comm.mesh import ParamGroups
from shardwise.comm.shards import RowShards
from shardwise.comm.transports.base import Gather, Work
from shardwise.errors import UsageError
from shardwise.kernels import adopt_edits, wide_dtype
from shardwise.kernels.moments import BLOCK
from shardwise.layout import EXPERT, SHARDING, Cut, Layout, Shape
from shardwise.materialize.precision import cast_dtypes
from shardwise.nn.packed_base import packing_of
from shardwise.parallel.experts import ExpertParallel
from shardwise.parallel.tensor_parallel import TensorParallel
from shardwise.train.offload.swap import Stored, editing

T = TypeVar("T")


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
        self,
        name: str,
        param: nn.Parameter,
        unit: Unit,
        dtype: torch.dtype,
        mesh: Mesh,
        stage: int,
        cut: Cut | None,
    ) -> None:
        self.name, self.param, self.unit, self.dtype = name, param, unit, dtype
        self.leaf = param  # has the whole value's shape, and gets its gradient; of a cut weight, a tensor of our own
        self.mesh, self.rank, self.groups = mesh, mesh.rank, mesh.param_groups
        self.group = mesh.group(mesh.shape.cut_axis)
        self.is_expert = mesh.size(EXPERT) > 1  # the ranks of its `group` have different batches
        self.plain_shape, self.packing = tuple(param.shape), packing_of(param)
        shape = self.plain_shape
        if self.packing is not None:
            shape, cut, self.dtype = self.packing.packed_shape, self.packing.packed_cut(name, cut), torch.uint8
        self.by_rows = Layout.of(shape, mesh.shape, cut, SHARDING)  # of the own rows
        self.layout = self.by_rows if stage > 0 else self.by_rows.unsharded  # of the kept part
        self.shape = self.layout.unsharded.shard_shape(mesh.rank)
        self.numel = math.prod(self.shape)
        # A scalar is kept as one row, which also tells its elementwise optimizer state from a step count.
        self.kept_shape = self.layout.shard_shape(mesh.rank) or (1,)
        self.rows = RowShards(self.by_rows, mesh.rank)
        self._own_shape, self._own_pieces = self.by_rows.shard_shape(mesh.rank), self.by_rows.pieces(mesh.rank)
        self.master: torch.Tensor | None = None  # the kept part in fp32, `working` itself if that is; None if frozen
        self.rounding: Rounding | None = None  # set before placement, for a weight that trains quantized
        self.unrounded: torch.Tensor | None = None  # in place of a master, if such a weight is frozen
        self.packs_state = False  # whether Adam's moments are kept in 8 bits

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
        return self.layout.cut is not None or self.layout.shard_size > 1

    @property
    def is_resident(self) -> bool:
        """Whether this rank keeps all of its experts' weight, and so never gathers it."""
        return self.is_expert and self.groups.shards.size == 1

    @property
    def has_whole_blocks(self) -> bool:
        """Whether each rank's rows of this matrix are made of whole blocks of the logical tensor's rows."""
        shape, cut = self.layout.shape, self.layout.cut
        if len(shape) < 2 or shape[-1] % BLOCK or wide_dtype(self.dtype) != torch.float32:
            return False
        ranks = range(self.group.size) if cut is not None and cut.dim == len(shape) - 1 else ()
        return not any(edge % BLOCK for rank in ranks for span in cut.spans(self.group.size, rank) for edge in span[:2])  # type: ignore[union-attr]

    @property
    def precise(self) -> torch.Tensor:
        if self.master is not None:
            return self.master
        return self.working if self.unrounded is None else self.unrounded

    @property
    def needs_separate_master(self) -> bool:
        return wide_dtype(self.dtype) != self.dtype or self.rounding is not None

    def kept_of(self, whole: torch.Tensor) -> torch.Tensor:
        return (self.rows.own(whole) if self.layout.sharded else whole.reshape(-1)).view(self.kept_shape)

    def own_of(self, kept: torch.Tensor) -> torch.Tensor:
        return kept if self.layout.sharded else self.rows.own(kept.view(-1))

    def counted_of(self, kept: torch.Tensor) -> list[torch.Tensor]:
        """What this rank adds to a sum over the logical tensor, in which no replica may count twice."""
        own = self.own_of(kept)
        if all(piece.primary for piece in self._own_pieces):
            return [own]
        own = own.view(self._own_shape)
        return [own[piece.local.slices].contiguous() for piece in self._own_pieces if piece.primary]

    def whole_of(self, logical: torch.Tensor) -> torch.Tensor:
        cut = self.layout.cut
        return logical if cut is None else self.group.local_part(logical.detach(), cut, cut.dim)

    def logical_of(self, whole: torch.Tensor) -> torch.Tensor:
        """Collective."""
        cut = self.layout.cut
        return whole if cut is None else self.group.all_gather(whole, cut, cut.dim)

    def gather_into(self, whole: torch.Tensor, kept: torch.Tensor) -> Gather:
        return self.rows.gather_into(whole, self.own_of(kept))

    def check_like(self, values: torch.Tensor, shape: Shape, dtype: torch.dtype | None = None) -> None:
        if (tuple(values.shape), values.dtype, values.device) != (shape, dtype or self.dtype, self.working.device):
            raise reshaped(self.name)

    @torch.no_grad()
    def adopt(self, whole: torch.Tensor) -> None:
        """Takes over a user's edit of the whole value. What it left alone keeps its fp32 precision."""
        edited = self.kept_of(whole)
        self.unit.await_snapshot()
        self.keep_edits(edited)
        self.working.copy_(edited)

    def keep_edits(self, edited: torch.Tensor) -> None:
        """Carries over to `precise` what differs in `edited`, a kept part, from the values that the engine wrote."""
        if self.rounding is not None:
            self.rounding.adopt_edits(edited)
        elif self.trained and self.needs_separate_master:
            self.unit.await_snapshot()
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
    copied: threading.Event | None = None  # set once the last save in the background no longer reads its shards

    def await_snapshot(self) -> None:
        """Before a write to its shards of the weights, the masters or the optimizer's state."""
        if self.copied is not None:
            self.copied.wait()

    @property
    def overlaps(self) -> bool:
        """Whether its collectives make progress while the rank computes."""
        return any(sharded.groups.shards.overlaps for sharded in self.params)


def make_units(
    model: nn.Module,
    blocks: Mapping[str, nn.Module],
    dtype: torch.dtype | None,
    mesh: Mesh,
    stage: int,
    split: TensorParallel,
    experts: ExpertParallel,
) -> list[Unit]:
    dtypes, members = cast_dtypes(model, dtype), unit_members(model, blocks, experts)
    return [make_unit(*item, dtypes, mesh, stage, split, experts) for item in members.items()]


def unit_members(
    model: nn.Module, blocks: Mapping[str, nn.Module], experts: ExpertParallel
) -> dict[str, dict[str, nn.Parameter]]:
    """One unit for each block, each layer of split experts, and each other module with parameters.

    A tied weight is its first owner's.
    """
    members: dict[str, dict[str, nn.Parameter]] = {}
    for name, param in model.named_parameters():
        owners = list(enclosing_names(name))
        home = experts.home_of(param) or next((owner for owner in owners if owner in blocks), owners[-1])
        members.setdefault(home, {})[name] = param
    return members


def make_unit(
    home: str,
    members: Mapping[str, nn.Parameter],
    dtypes: Mapping[str, torch.dtype],
    mesh: Mesh,
    stage: int,
    split: TensorParallel,
    experts: ExpertParallel,
) -> Unit:
    unit, of_experts = Unit(home), mesh.of_experts(experts.size)
    for name, param in members.items():
        own_mesh, cut = (of_experts, cut) if (cut := experts.cut_of(param)) else (mesh, split.cut_of(param))
        unit.params.append(ShardedParam(name, param, unit, dtypes[name], own_mesh, stage, cut))
    return unit


def by_group(params: Sequence[ShardedParam], items: Iterable[T], start: Callable[[ParamGroups, list[T]], Work]) -> Work:
    """Starts one collective for the items of each set of ranks."""
    grouped: dict[ParamGroups, list[T]] = {}
    for sharded, item in zip(params, items, strict=True):
        grouped.setdefault(sharded.groups, []).append(item)
    return Work.of([start(groups, its_items) for groups, its_items in grouped.items()])


def enclosing_names(name: str) -> Iterable[str]:
    """The names of the modules around `name`, from the model itself inwards."""
    parts = name.split(".")
    return (".".join(parts[:length]) for length in range(len(parts)))
