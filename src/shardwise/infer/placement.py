"""Gives each parameter its storage on this rank: its cut, in its dtype, and for fused layers in their one matrix."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.comm import Mesh
from shardwise.comm.buffers import allocate
from shardwise.errors import ModelError
from shardwise.infer.packing import PackedStorage
from shardwise.kernels.heap import trim_heap
from shardwise.layout import Layout, Piece, Shape
from shardwise.loading import Weights
from shardwise.materialize import replace_data
from shardwise.materialize.precision import cast_dtypes
from shardwise.nn.quantized_weight import QuantizedWeight
from shardwise.parallel.tensor_parallel import TensorParallel


@dataclass(eq=False)
class LocalParam:
    """What a parameter is to become."""

    name: str
    param: nn.Parameter
    dtype: torch.dtype
    shape: Shape
    pieces: list[Piece]
    is_cut: bool


class FusedStorage:
    """The storage of layers that are fused, [outputs, inputs]. It is allocated when its first stretch is filled."""

    def __init__(self, layers: Sequence[tuple[Any, bool]], placement: Placement) -> None:
        self.layers, self._device = [layer for layer, _ in layers], placement.device
        weights = [(placement.targets[id(layer.weight)], transposed) for layer, transposed in layers]
        self.widths = [target.shape[transposed] for target, transposed in weights]
        first, transposed = weights[0]
        self._inputs, self._dtype = first.shape[not transposed], first.dtype
        self._transposed = [transposed for _, transposed in layers]

    @functools.cached_property
    def weight(self) -> Tensor:
        return empty((sum(self.widths), self._inputs), self._dtype, self._device)

    @functools.cached_property
    def bias(self) -> Tensor | None:
        if all(layer.bias is None for layer in self.layers):
            return None
        return empty((sum(self.widths),), self._dtype, self._device).zero_()  # Whisper's keys have none

    def room_for(self, param: Tensor) -> Tensor:
        index = next(i for i, layer in enumerate(self.layers) if param is layer.weight or param is layer.bias)
        if self.bias is not None and param is self.layers[index].bias:
            return self.bias.split(self.widths)[index].data
        stretch = self.weight.split(self.widths)[index]
        return (stretch.T if self._transposed[index] else stretch).data


class Placement:
    """Constructing it and `read_ahead` leave the model as it is. After `commit` has begun there is no way back."""

    def __init__(
        self, model: nn.Module, split: TensorParallel, dtype: torch.dtype | None, packing: PackedStorage, mesh: Mesh
    ) -> None:
        self.device, self._packing, self._mesh = mesh.device, packing, mesh
        self.targets: dict[int, LocalParam] = {}
        self._matrices: dict[int, FusedStorage] = {}
        self._read: dict[int, Tensor] = {}
        dtypes = cast_dtypes(model, dtype)
        for name, param in model.named_parameters():
            wanted = dtypes[name]
            if _is_dense(param) or (isinstance(param, QuantizedWeight) and id(param) in packing.windows):
                layout = Layout.of(param.shape, mesh.shape, cut := split.cut_of(param))
                shape, pieces = layout.shard_shape(mesh.rank), layout.pieces(mesh.rank)
                self.targets[id(param)] = LocalParam(name, param, wanted, shape, pieces, cut is not None)
            elif (
                mesh.world_size > 1
                or id(param) in packing.windows
                or (wanted, mesh.device) != (param.dtype, param.device)
            ):
                raise ModelError(
                    f"{name} is a {type(param).__name__} ({param.layout}), and only dense tensors can be split, cast, "
                    "quantized, moved or sent to other ranks. Give the model's plain floating-point weights."
                )

    def fuse(self, layers: Sequence[tuple[nn.Module, bool]]) -> FusedStorage:
        """Each layer comes with whether it stores its weight transposed."""
        matrix = FusedStorage(layers, self)
        self._matrices |= {id(param): matrix for layer, _ in layers for param in layer.parameters(recurse=False)}
        return matrix

    def read_ahead(self, weights: Weights) -> None:
        """Reads what replaces a meta tensor, which takes no more memory now than later."""
        self._packing.read_ahead(weights)
        for key, target in self.targets.items():
            if target.param.is_meta and key not in self._packing.windows:
                weights.fill(target.name, target.pieces, self._read.setdefault(key, self._room_for(target)))

    def commit(self, weights: Weights) -> None:
        """Collective. Each whole weight is let go of as soon as it is cut."""
        for key, target in self.targets.items():
            if key in self._packing.windows:
                is_rounded = weights.provides(target.name) or isinstance(target.param, QuantizedWeight)
                own = None if is_rounded else self._whole_from_first_rank(target)
                self._packing.commit(target.param, own, target.dtype)
                continue
            if (data := self._read.pop(key, None)) is None:
                if weights.provides(target.name):
                    weights.fill(target.name, target.pieces, data := self._room_for(target))
                else:
                    data = self._from_first_rank(target)
            target.param.grad = None
            replace_data(target.param.requires_grad_(False), data, reshape=True)
        trim_heap()

    def _whole_from_first_rank(self, target: LocalParam) -> Tensor:
        whole = target.param.detach().to(self.device)
        if self._mesh.world_size > 1:
            whole = whole.clone() if whole.is_inference() else whole
            self._mesh.broadcast(whole := whole.contiguous(), 0, f"init_inference of {target.name}")
        return whole

    def _from_first_rank(self, target: LocalParam) -> Tensor:
        whole = self._whole_from_first_rank(target)
        if not target.is_cut and id(target.param) not in self._matrices:
            return whole.to(target.dtype)
        room = self._room_for(target)
        for piece in target.pieces:
            room[piece.local.slices].copy_(whole[piece.logical.slices])
        return room

    def _room_for(self, target: LocalParam) -> Tensor:
        matrix = self._matrices.get(id(target.param))
        room = empty(target.shape, target.dtype, self.device) if matrix is None else matrix.room_for(target.param)
        if sum(piece.local.numel for piece in target.pieces) < room.numel():
            room.zero_()  # a vocabulary's padding
        return room


def empty(shape: Shape, dtype: torch.dtype, device: torch.device) -> Tensor:
    memory = allocate(math.prod(shape) * dtype.itemsize, device).untyped_storage()
    return torch.empty(0, dtype=dtype, device=device).set_(memory, 0, shape)  # type: ignore[call-overload]


def _is_dense(param: Tensor) -> bool:
    plain = type(param).__torch_dispatch__ is Tensor.__torch_dispatch__
    return plain and param.layout == torch.strided and not nn.parameter.is_lazy(param)
