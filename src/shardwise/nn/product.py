"""The matrix product of inference."""

from __future__ import annotations

from torch import Tensor
from torch.nn import functional


def multiply(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return functional.linear(input, weight, bias)
