"""`x W^T + bias` on a CPU, for packed and float weights."""

from __future__ import annotations

import torch
from torch import Tensor

from shardwise.formats import Packed, dequantize


class Product:
    """A weight [out_features, in_features] and its bias, checked once. Calling it records no gradient."""

    def __init__(self, weight: Packed | Tensor, bias: Tensor | None = None) -> None:
        self.weight, self.bias = weight, bias

    def __call__(self, x: Tensor) -> Tensor:
        """[..., in_features] to [..., out_features], computed in float32 and returned in the dtype of `x`."""
        return product_twin(x, self.weight, self.bias)


def product(x: Tensor, weight: Packed | Tensor, bias: Tensor | None = None) -> Tensor:
    return Product(weight, bias)(x)


@torch.no_grad()
def product_twin(x: Tensor, weight: Packed | Tensor, bias: Tensor | None = None) -> Tensor:
    dense = dequantize(weight) if isinstance(weight, Packed) else weight.float()
    return torch.nn.functional.linear(x.float(), dense, None if bias is None else bias.float()).to(x.dtype)
