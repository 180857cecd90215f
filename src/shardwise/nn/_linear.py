"""A linear layer that keeps no copy of its weight for backward.

Under autocast, torch's own keeps the weight's 16-bit cast alive until backward. This one saves the weight that it was
given, which stage 3 can free and gather again, and casts it anew in backward.
"""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardwise.torch_internals import in_forward_ad


class _Linear(torch.autograd.Function):
    """The product of two matrices in the dtype of the input. Its backward is itself differentiable."""

    generate_vmap_rule = True

    @staticmethod
    def forward(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # Casting here keeps the copy out of autocast's cache, where it would live until the autocast block ends.
        return functional.linear(input, weight.to(input.dtype), bias)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor | None], output: Tensor) -> None:
        input, weight, bias = inputs
        needs_input, needs_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(input if needs_weight else None, weight if needs_input else None)
        ctx.bias_shape = None if bias is None else bias.shape

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        input, weight = ctx.saved_tensors
        needs_input, needs_weight, needs_bias = ctx.needs_input_grad
        grad_input = grad_weight = grad_bias = None
        # `grad` has the forward's dtype, so the forward's autocast setting holds wherever backward is called.
        with _without_autocast(grad):
            if needs_input:
                grad_input = grad @ weight.to(grad.dtype).conj()
            if needs_weight:
                grad_weight = grad.T @ input.conj()
            if needs_bias:
                grad_bias = grad.sum_to_size(ctx.bias_shape)
        return grad_input, grad_weight, grad_bias


def _without_autocast(tensor: Tensor) -> AbstractContextManager[object]:
    return nullcontext() if _autocast_dtype(tensor) is None else torch.autocast(tensor.device.type, enabled=False)


def _autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """What autocast would cast this operand of a matrix product to, or None if it would leave it."""
    device = tensor.device.type
    # torch 2.11 cannot compile the question whether a device has autocast.
    available = device in ("cpu", "cuda") or torch.amp.is_autocast_available(device)
    enabled = available and torch.is_autocast_enabled(device)
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    return torch.get_autocast_dtype(device) if enabled and eligible else None


def _autocast(tensor: Tensor) -> Tensor:
    return tensor.to(_autocast_dtype(tensor) or tensor.dtype)


def _is_usual(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """A matrix and a vector that fit the input. torch handles the rest, and words the errors."""
    same_dtype = (_autocast_dtype(input) or input.dtype) == (_autocast_dtype(weight) or weight.dtype)
    return same_dtype and input.dim() > 0 and weight.dim() == 2 and (bias is None or bias.dim() <= 1)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, keeping no gathered or cast weight alive for backward."""
    # Forward mode runs on torch's own: nested, it takes a custom function's second derivative for zero.
    if in_forward_ad() or not _is_usual(input, weight, bias):
        return functional.linear(input, weight, bias)
    # Reshaped out here, because a view made inside a custom function cannot be changed in place.
    batch = input.shape[:-1]
    rows = _autocast(input).reshape(math.prod(batch), input.shape[-1])
    output = _Linear.apply(rows, weight, None if bias is None else _autocast(bias))
    return output.view(*batch, weight.shape[0])


class Linear(torch.nn.Linear):
    """`torch.nn.Linear`, computed by `shardwise.nn.linear`."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)
