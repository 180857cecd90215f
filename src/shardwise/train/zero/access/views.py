"""Views of weights that a model keeps from before `initialize`, such as `self.back = self.encoder.weight.T`."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from shardwise.errors import ModelError
from shardwise.materialize.model_tensors import model_tensors
from shardwise.torch_internals import plain_subclasses, storage_address, swap_contents


class KeptView(NamedTuple):
    tensor: Tensor
    param: Tensor
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int  # from the weight's first element
    differentiable: bool

    def restore(self) -> None:
        """Collective. Makes the same object a view of the weight again, wherever the engine has put that."""
        with torch.enable_grad():
            whole = self.param.view_as(self.param) if self.differentiable else self.param.detach()
            view = whole.as_strided(self.shape, self.strides, int(whole.storage_offset()) + self.offset)
        swap_contents(self.tensor, view)


def find_views(model: nn.Module) -> list[KeptView]:
    places = [place for place in model_tensors(model) if place.tensor.layout == torch.strided]
    views = []
    with plain_subclasses():
        weights: dict[int, list[tuple[str, Tensor]]] = {}
        for place in (place for place in places if place.tensor.numel() and storage_address(place.tensor)):
            tensor, address = place.tensor, storage_address(place.tensor)
            if place.is_parameter:  # these come first
                weights.setdefault(address, []).append((place.names[0], tensor))
            elif overlapped := [each for each in weights.get(address, ()) if _overlap(tensor, each[1])]:
                views.append(_describe(place.names[0], tensor, *overlapped[0]))
    return views


def _describe(name: str, tensor: Tensor, weight_name: str, weight: Tensor) -> KeptView:
    (start, stop), (first, last) = _bytes_of(tensor), _bytes_of(weight)
    if not weight.is_contiguous() or tensor.dtype != weight.dtype or start < first or stop > last:
        raise ModelError(
            f"{name} shares its memory with {weight_name} in a way that sharding would undo. Take it from the weight "
            "in forward, or clone it."
        )
    offset = (start - first) // tensor.itemsize
    return KeptView(tensor, weight, tuple(tensor.shape), tensor.stride(), offset, tensor.grad_fn is not None)


def _bytes_of(tensor: Tensor) -> tuple[int, int]:
    length = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return int(tensor.storage_offset()) * tensor.itemsize, int(tensor.storage_offset() + length) * tensor.itemsize


def _overlap(one: Tensor, other: Tensor) -> bool:
    (start, stop), (first, last) = _bytes_of(one), _bytes_of(other)
    return start < last and first < stop
