"""Gives each parameter its storage on this rank: its cut, packed or in its dtype, and fused layers in one matrix."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.comm import Mesh
from shardwise.comm.buffers import allocate, carve, packed_size
from shardwise.errors import ModelError
from shardwise.formats import LARGEST_SCALE, Format, Packed
from shardwise.kernels.heap import trim_heap
from shardwise.layout import TENSOR, Layout, Piece, Shape
from shardwise.loading import Weights
from shardwise.materialize import replace_data
from shardwise.materialize.precision import cast_dtypes
from shardwise.nn.quantized_weight import PackedMatrix, QuantizedWeight
from shardwise.parallel.tensor_parallel import TensorParallel
from shardwise.quant.targets import Target, install
from shardwise.quant.window import Window


class PackedStorage:
    """Constructing it and `read_ahead` leave the model as it is."""

    def __init__(self, formats: dict[Target, Format], split: TensorParallel, mesh: Mesh) -> None:
        self._mesh = mesh
        self.windows = {
            id(target.param): Window.of(
                target, format, split.cut_of(target.param), mesh.size(TENSOR), mesh.index(TENSOR)
            )
            for target, format in formats.items()
        }
        self._packed: dict[int, Packed] = {}

    def layers(self) -> Iterator[nn.Module]:
        return (layer for each in self.windows.values() if not each.experts for layer in each.target.layers)

    def read_ahead(self, weights: Weights) -> None:
        """Packs all that comes from files, and checks that the model's own values can be packed."""
        stored = {key: weights.packed(window.target.name) for key, window in self.windows.items()}
        for key, window in self.windows.items():
            if (found := stored[key]) is not None and window.is_one_box and self._mesh.device.type == "cpu":
                self._packed[key] = window.view(found[0])
            elif (own := window.target.packed) is not None and self._keeps(own):
                self._packed[key] = own
        for key, room in self._rooms([key for key in self.windows if key not in self._packed]):
            window, self._packed[key] = self.windows[key], room
            if (found := stored[key]) is not None:
                window.copy(found[0], room)
            elif weights.provides(window.target.name):
                window.quantize_from(weights, room)
            elif self._mesh.rank == 0 and window.target.packed is None:
                _check_values(window)

    def commit(self, param: Tensor, whole: Tensor | None, dtype: torch.dtype) -> None:
        """Collective. `whole` has the values, unless they came from files or the model has them packed."""
        window, packed = self.windows[id(param)], self._packed.pop(id(param))
        if whole is not None:
            window.quantize_tensor(whole, packed)
        elif (own := window.target.packed) is not None and own is not packed:
            window.copy(own.map(partial(self._from_first_rank, window.target.name)), packed)
        install(window.target, PackedMatrix(packed, window.own, window.experts), dtype)

    def _keeps(self, own: Packed) -> bool:
        return self._mesh.world_size == 1 and own.device == self._mesh.device

    def _from_first_rank(self, name: str, tensor: Tensor) -> Tensor:
        copy = tensor.to(self._mesh.device, copy=True, memory_format=torch.contiguous_format)
        if self._mesh.world_size > 1:
            self._mesh.broadcast(copy, 0, f"init_inference of {name}")
        return copy

    def _rooms(self, keys: list[int]) -> Iterator[tuple[int, Packed]]:
        """In one allocation: huge pages can back it, and no freed block is caught between the matrices."""
        windows = [self.windows[key] for key in keys]
        outlines = [Packed.empty(window.format, *window.shape, device="meta") for window in windows]
        specs = [(tensor.shape, tensor.dtype) for outline in outlines for tensor in outline.tensors().values()]
        tensors = iter(carve(allocate(packed_size(specs), self._mesh.device), specs))
        return zip(keys, (outline.map(lambda _: next(tensors)) for outline in outlines), strict=True)


def _check_values(window: Window) -> None:
    values = window.target.param.detach()
    low, high = map(float, values.aminmax())
    if not abs(low) + abs(high) < LARGEST_SCALE:  # then rounding may fail, and says why
        whole = Window.of(window.target, window.format)
        whole.quantize_tensor(values, Packed.empty(whole.format, *whole.shape, values.device))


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
