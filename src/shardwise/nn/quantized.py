"""Computes with a packed matrix: the whole of a layer's, or a tensor-parallel rank's cut of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.errors import UsageError
from shardwise.formats import Packed, dequantize, lookup
from shardwise.kernels import Product
from shardwise.kernels.gpu import gpu_product

Span = tuple[int, int]


class PackedMatrix:
    """[outputs, inputs]. A cut inside a group keeps that group whole: `own` then says which columns are the inputs."""

    def __init__(self, packed: Packed, own: Sequence[Span] | None = None) -> None:
        self.packed, self.own = packed, own
        self.shape = packed.out_features, packed.in_features if own is None else sum(b - a for a, b in own)
        self._product: Product | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedMatrix, (self.packed.map(torch.clone), self.own)  # other matrices lie in the same memory

    @torch.compiler.disable
    def multiply(self, input: Tensor, bias: Tensor | None) -> Tensor:
        """`functional.linear`, recording no gradient."""
        if self.own is not None:
            input = self._widened(input, self.own)
        if not input.is_cpu:
            return gpu_product(input, self.packed, bias)
        product = self._product
        if product is None or product.bias is not bias:
            product = self._product = Product(self.packed, bias)
        return product(input)

    def lookup(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        return self._narrowed(lookup(self.packed, ids, dtype))

    def floats(self, dtype: torch.dtype) -> Tensor:
        return self._narrowed(dequantize(self.packed, dtype))

    def _widened(self, input: Tensor, own: Sequence[Span]) -> Tensor:
        if input.shape[-1:] != self.shape[1:]:
            raise UsageError(f"This layer takes {self.shape[1]} features, not {list(input.shape)}. Check its input.")
        wide = input.new_zeros(*input.shape[:-1], self.packed.in_features)
        for (start, stop), part in zip(own, input.split([stop - start for start, stop in own], -1), strict=True):
            wide[..., start:stop] = part
        return wide

    def _narrowed(self, rows: Tensor) -> Tensor:
        return rows if self.own is None else torch.cat([rows[..., start:stop] for start, stop in self.own], -1)
