"""Gives a model, built on meta or for real, its storage on this rank."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import nn

from shardwise.comm import Mesh
from shardwise.comm.buffers import allocate, zeros_back_to_back
from shardwise.errors import ModelError
from shardwise.layout import Box, Piece, overlaps
from shardwise.materialize import replace_data
from shardwise.nn.packed_base import Packing
from shardwise.nn.placeholder import poison
from shardwise.train.offload.offloader import Offloader
from shardwise.train.offload.stores import Store
from shardwise.train.zero.params import ShardedParam, Unit
from shardwise.train.zero.specs import master_specs, working_specs


def check_placeable(model: nn.Module) -> None:
    first_at: dict[tuple[torch.device, int], str] = {}
    for name, param in model.named_parameters():
        if nn.parameter.is_lazy(param):
            raise ModelError(f"{name} has no shape yet. Run one batch through the lazy module before initialize.")
        if param.layout != torch.strided or type(param).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise ModelError(f"{name} is a {type(param).__name__} ({param.layout}). Only dense tensors can be sharded.")
        if not param.is_meta and param.numel():
            first = first_at.setdefault((param.device, param.data_ptr()), name)
            if first != name:
                raise ModelError(
                    f"{name} and {first} are two parameters over the same memory, and sharding would part them. "
                    "Tie them by assigning one Parameter to both modules."
                )


@torch.no_grad()
def place_parameters(
    units: Sequence[Unit],
    trained: Collection[ShardedParam],
    source: Any,
    mesh: Mesh,
    stage: int,
    offloader: Offloader,
    blank: bool,
) -> None:
    """Fills what this rank keeps. Below stage 3 the other ranks' rows are still to be gathered."""
    unequal = _initialized_unequally([sharded for unit in units for sharded in unit.params], source, mesh)
    for unit in units:
        if stage == 3:
            shards = zeros_back_to_back(working_specs(unit.params), mesh.device)
            for sharded, shard in zip(unit.params, shards, strict=True):
                sharded.working = shard
        masters = _allocate_masters([sharded for sharded in unit.params if sharded in trained], offloader, None)
        for sharded in unit.params:
            given = None
            if sharded in unequal:
                given = source.read(sharded.name, sharded.plain_shape, sharded.param.dtype, mesh.device)
            elif not source.provides(sharded.name):
                given = sharded.param.detach().to(mesh.device).contiguous()
            if given is not None:
                mesh.broadcast(given, 0, f"initialize of {sharded.name}")
                given = sharded.whole_of(given)
            if stage == 3:
                data = sharded.working.new_full((), poison(sharded.dtype)).expand(sharded.shape)
            elif given is not None and given.dtype == sharded.dtype:
                data = given
            else:
                memory = allocate(sharded.numel * sharded.dtype.itemsize, mesh.device)
                data = memory.view(sharded.dtype).view(sharded.shape).data
            sharded.param.grad = None
            replace_data(sharded.param, data, reshape=True)
            if stage < 3:
                sharded.working = sharded.kept_of(sharded.param.data)
            if sharded in trained:
                sharded.master = masters.get(sharded, sharded.working)
            elif sharded.rounding is not None:
                sharded.unrounded = torch.empty_like(sharded.working)
            if given is None:
                shard = sharded.precise.view(sharded.layout.shard_shape(sharded.rank))
                pieces = sharded.layout.pieces(sharded.rank)
                if blank or sum(piece.local.numel for piece in pieces) < shard.numel():
                    shard.zero_()  # a vocabulary's padding
                if sharded.packing is None and not blank:
                    source.fill(sharded.name, pieces, shard)
                elif sharded.packing is not None:
                    _fill_packed(sharded.name, sharded.packing, source, pieces, shard)
            else:
                sharded.precise.copy_(sharded.kept_of(given))
            sharded.working.copy_(sharded.precise)
        if offloader.active:
            offloader.move_weights(unit, offloader.weights, offloader.state)
    offloader.drain()


def _initialized_unequally(params: Sequence[ShardedParam], source: Any, mesh: Mesh) -> set[ShardedParam]:
    """Collective. Those whose values each rank has drawn in its own way, as from NumPy. Rank 0's are to count."""
    if mesh.world_size == 1:
        return set()
    prints = mesh.share([source.fingerprint(sharded.name) for sharded in params])
    return {each for each, *theirs in zip(params, *prints, strict=True) if len(set(theirs)) > 1 and not each.packing}


def _fill_packed(name: str, packing: Packing, source: Any, pieces: Sequence[Piece], shard: torch.Tensor) -> None:
    """Reads and packs the rows of this rank's pieces, of one matrix at a time."""
    for start, stop in {run for piece in pieces for run in packing.runs(piece.logical.start[0], piece.logical.stop[0])}:
        box = Box.whole(packing.shape).along(packing.leading_dim, start, stop)
        packed = packing.pack(source.read(name, box, torch.float32))
        rows = Piece(Box.whole(packing.packed_shape).along(0, start, stop), Box.whole(packed.shape))
        for there, here in overlaps([rows], pieces):
            shard[here.slices].copy_(packed[there.slices])


def add_masters(params: Sequence[ShardedParam], offloader: Offloader) -> None:
    """For weights that were frozen when they were placed."""
    masters = _allocate_masters(params, offloader, offloader.state)
    for sharded in params:
        sharded.master = masters[sharded].copy_(sharded.precise) if sharded in masters else sharded.working
        sharded.unrounded = None


def _allocate_masters(
    params: Sequence[ShardedParam], offloader: Offloader, store: Store | None
) -> dict[ShardedParam, torch.Tensor]:
    narrow = [sharded for sharded in params if sharded.needs_separate_master]
    masters = offloader.zeros(store, master_specs(narrow))
    return dict(zip(narrow, masters, strict=True))
