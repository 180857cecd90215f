"""Gives each weight that is to be quantized its packed storage on this rank."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from shardwise.comm import Mesh
from shardwise.comm.buffers import allocate, carve, packed_size
from shardwise.formats import LARGEST_SCALE, Format, Packed
from shardwise.layout import TENSOR
from shardwise.loading import Weights
from shardwise.nn.quantized_weight import PackedMatrix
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
        return (layer for window in self.windows.values() for layer in window.target.layers)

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
        install(window.target, PackedMatrix(packed, window.own), dtype)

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
