"""Gives a model, built on meta or for real, its storage on this rank."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import nn

from shardwise.comm import Mesh
from shardwise.comm.buffers import allocate, zeros_back_to_back
from shardwise.errors import ModelError
from shardwise.kernels import wide_dtype
from shardwise.layout import Box, Piece, overlaps
from shardwise.materialize import replace_data
from shardwise.nn.packed_base import Packing
from shardwise.nn.placeholder import poison
from shardwise.train.offload.residence import Residence
from shardwise.train.offload.stores import Store
from shardwise.train.slots import Slot, Unit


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
    units: Sequence[Unit], trained: Collection[Slot], source: Any, mesh: Mesh, stage: int, residence: Residence
) -> None:
    """Fills what this rank keeps. Below stage 3 the other ranks' rows are still to be gathered."""
    unequal = _initialized_unequally([slot for unit in units for slot in unit.slots], source, mesh)
    for unit in units:
        if stage == 3:
            shards = zeros_back_to_back([(slot.kept_shape, slot.dtype) for slot in unit.slots], mesh.device)
            for slot, shard in zip(unit.slots, shards, strict=True):
                slot.working = shard
        masters = _allocate_masters([slot for slot in unit.slots if slot in trained], residence, None)
        for slot in unit.slots:
            given = None
            if slot in unequal:
                given = torch.empty(slot.plain_shape, dtype=slot.param.dtype, device=mesh.device)
                source.fill(slot.name, [Piece(Box.whole(slot.plain_shape), Box.whole(slot.plain_shape))], given)
            elif not source.provides(slot.name):
                given = slot.param.detach().to(mesh.device).contiguous()
            if given is not None:
                mesh.broadcast(given, 0, f"initialize of {slot.name}")
                given = slot.whole_of(given)
            if stage == 3:
                data = torch.full((), poison(slot.dtype), dtype=slot.dtype, device=mesh.device).expand(slot.shape)
            elif given is not None and given.dtype == slot.dtype:
                data = given
            else:
                data = allocate(slot.numel * slot.dtype.itemsize, mesh.device).view(slot.dtype).view(slot.shape).data
            slot.param.grad = None
            replace_data(slot.param, data, reshape=True)
            if stage < 3:
                slot.working = slot.kept_of(slot.param.data)
            if slot in trained:
                slot.master = masters.get(slot, slot.working)
            elif slot.rounding is not None:
                slot.unrounded = torch.empty_like(slot.working)
            if given is None:
                shard = slot.precise.view(slot.layout.shard_shape(slot.coord))
                pieces = slot.layout.pieces(slot.coord)
                if sum(piece.local.numel for piece in pieces) < shard.numel():
                    shard.zero_()  # a vocabulary's padding
                if slot.packing is None:
                    source.fill(slot.name, pieces, shard)
                else:
                    _fill_packed(slot.name, slot.packing, source, pieces, shard)
            else:
                slot.precise.copy_(slot.kept_of(given))
            slot.working.copy_(slot.precise)
        if residence.active:
            residence.move_weights(unit, residence.weights, residence.state)
    residence.drain()


def _initialized_unequally(slots: Sequence[Slot], source: Any, mesh: Mesh) -> set[Slot]:
    """Collective. Those whose values each rank has drawn in its own way, as from NumPy. Rank 0's are to count."""
    if mesh.world_size == 1:
        return set()
    prints = mesh.share([source.fingerprint(slot.name) for slot in slots])
    return {slot for slot, *theirs in zip(slots, *prints, strict=True) if len(set(theirs)) > 1 and not slot.packing}


def _fill_packed(name: str, packing: Packing, source: Any, pieces: Sequence[Piece], shard: torch.Tensor) -> None:
    """Reads and packs the rows of this rank's pieces, of one matrix at a time."""
    for start, stop in {(piece.logical.start[0], piece.logical.stop[0]) for piece in pieces}:
        box = Box.whole(packing.shape).along(int(packing.transposed), start, stop)
        floats = torch.empty(box.shape, dtype=torch.float32, device="cpu")
        source.fill(name, [Piece(box, Box.whole(box.shape))], floats)
        packed = packing.pack(floats.T if packing.transposed else floats)
        rows = Piece(Box.whole(packing.packed_shape).along(0, start, stop), Box.whole(packed.shape))
        for there, here in overlaps([rows], pieces):
            shard[here.slices].copy_(packed[there.slices])


def add_masters(slots: Sequence[Slot], residence: Residence) -> None:
    """For weights that were frozen when they were placed."""
    masters = _allocate_masters(slots, residence, residence.state)
    for slot in slots:
        slot.master = masters[slot].copy_(slot.precise) if slot in masters else slot.working
        slot.unrounded = None


def _allocate_masters(slots: Sequence[Slot], residence: Residence, store: Store | None) -> dict[Slot, torch.Tensor]:
    narrow = [slot for slot in slots if slot.needs_separate_master]
    masters = residence.zeros(store, [(slot.kept_shape, wide_dtype(slot.dtype)) for slot in narrow])
    return dict(zip(narrow, masters, strict=True))
