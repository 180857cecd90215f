"""The matrix product of inference: the native kernel where it beats torch's."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor
from torch.nn import functional

from shardwise.kernels import Product, native
from shardwise.kernels.matrices import FLOATS, is_native
from shardwise.torch_internals import is_tracing

# Beyond this many rows of input, torch's libraries catch up: they repack the weight, and can use wider vectors.
_FEW_ROWS = {"AVX2": 256, "AVX512": 16}


class Multiplier:
    """`functional.linear` for one layer. It remembers the weight, which the kernel checks only once."""

    def __init__(self) -> None:
        self._bound: tuple[Tensor | None, Tensor | None, Product | None] = (None, None, None)

    def __call__(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if torch.compiler.is_compiling() or not _suits_kernel(input, weight):
            return functional.linear(input, weight, bias)
        known_weight, known_bias, product = self._bound
        if known_weight is not weight or known_bias is not bias:
            product = Product(weight, bias) if is_native(weight) else None
            self._bound = weight, bias, product
        if product is None or (bias is not None and bias.requires_grad):
            return functional.linear(input, weight, bias)
        return product(input)


def _suits_kernel(input: Tensor, weight: Tensor) -> bool:
    dtype = input.dtype
    if type(input) is not Tensor or not input.is_cpu or input.is_nested or dtype is not weight.dtype:
        return False
    if input.requires_grad or weight.requires_grad or torch.is_autocast_enabled("cpu") or is_tracing():
        return False
    return input.dim() > 0 and 0 < input.numel() <= _most_rows(dtype) * input.shape[-1]


@functools.cache
def _most_rows(dtype: torch.dtype) -> float:
    few = _FEW_ROWS.get(torch.backends.cpu.get_cpu_capability(), 0)
    if not few or dtype not in FLOATS or native.library() is None:
        return 0
    if dtype is torch.float32:
        return few
    # Where the processor has no arithmetic in this dtype, torch falls back on loops that are six times slower.
    name = "bf16" if dtype is torch.bfloat16 else "fp16"
    in_hardware = torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")()
    return few if in_hardware else math.inf
