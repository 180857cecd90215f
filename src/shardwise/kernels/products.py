"""`x W^T + bias` on a CPU, for packed and float weights."""

import ctypes
import os
from typing import Any

import torch
from torch import Tensor

from shardwise.errors import UsageError
from shardwise.formats import UNIT, BlockFormat, Packed, dequantize, in_groups
from shardwise.kernels.matrices import ORDINARY, describe, is_native
from shardwise.kernels.native import library

NARROW_BITS = 4  # weights of up to this many bits meet 8-bit activations, and the others 16-bit ones
TWIN_BLOCK = 1 << 20  # weights that the twin holds in floats at a time
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
WORTH_A_CROWD = 1 << 23  # multiplications that take as long as waking more threads than there are cores


class Product:
    """A weight [out_features, in_features] and its bias, checked once. Calling it records no gradient."""

    def __init__(self, weight: Packed | Tensor, bias: Tensor | None = None) -> None:
        _check_layer(weight, bias)
        self.weight, self.bias = weight, bias
        self._parts = tuple(weight.tensors().values()) if isinstance(weight, Packed) else (weight,)
        self._bind()

    def _bind(self) -> None:
        self._out_features, self._in_features = self.weight.shape
        matrix = describe(self.weight) if is_native(self.weight) else None
        # One assignment, because other threads may be calling.
        self._bound = self._whereabouts(), None if matrix is None else ctypes.byref(matrix)

    def _whereabouts(self) -> list[Any]:
        if isinstance(self.weight, Tensor):
            return [self.weight.data_ptr(), self.weight.shape, self.weight.stride(), self.weight.dtype]
        return [(part.data_ptr(), part.shape) for part in self._parts]

    def __reduce__(self) -> tuple[Any, ...]:
        return Product, (self.weight, self.bias)

    def __call__(self, x: Tensor) -> Tensor:
        """[..., in_features] to [..., out_features], computed in float32 and returned in the dtype of `x`."""
        if self._bound[0] != self._whereabouts():  # share_memory_() and `.data =` move a tensor's values
            self._bind()
        native, matrix, shape, bias = library(), self._bound[1], x.shape, self.bias
        fits = shape and shape[-1] == self._in_features and x.is_floating_point() and x.is_cpu and type(x) in ORDINARY
        if bias is not None:
            fits = fits and bias.shape == (self._out_features,) and bias.is_cpu and type(bias) in ORDINARY
        if native is None or matrix is None or not fits or not self._in_features:
            return product_twin(x, self.weight, bias)  # it also explains what does not fit
        values, bias = _plain(x), None if bias is None else _plain(bias)
        out = values.new_empty((*shape[:-1], self._out_features))
        rows, biases = values.numel() // self._in_features, None if bias is None else bias.data_ptr()
        threads = torch.get_num_threads()
        if threads > CORES and values.numel() * self._out_features < WORTH_A_CROWD:
            threads = 1
        if not native.sw_linear(matrix, biases, values.data_ptr(), rows, out.data_ptr(), threads):
            raise MemoryError("No memory is left for the quantized activations. Use a smaller batch.")
        return out if x.dtype is torch.float32 else out.to(x.dtype)


def _plain(tensor: Tensor) -> Tensor:
    if tensor.dtype is not torch.float32 or not tensor.is_contiguous() or tensor.is_neg():
        tensor = tensor.detach().float().resolve_neg().contiguous()
    if tensor.untyped_storage().nbytes() < tensor.nbytes:
        raise UsageError("The memory of an input or a bias has been freed. Gather it before multiplying.")
    return tensor


def product(x: Tensor, weight: Packed | Tensor, bias: Tensor | None = None) -> Tensor:
    return Product(weight, bias)(x)


def _check_layer(weight: Packed | Tensor, bias: Tensor | None) -> None:
    if isinstance(weight, Tensor) and (weight.dim() != 2 or not weight.is_floating_point()):
        raise UsageError(
            f"The weight is {weight.dtype} {list(weight.shape)}. Give a matrix of floats, or a packed one."
        )
    if bias is not None and (bias.shape != weight.shape[:1] or bias.device != weight.device):
        raise UsageError(
            f"A bias {list(bias.shape)} on {bias.device} does not fit a weight {list(weight.shape)} on "
            f"{weight.device}. Give one value for each row, on the weight's device."
        )


def round_activations(x: Tensor, weight_bits: int) -> Tensor:
    """Float32 rows as the kernels see them beside weights of this width: integers, with a scale for every 32."""
    units = in_groups(x, UNIT)
    largest = units.abs().amax(2, keepdim=True)
    limit = torch.full_like(largest, 127 if weight_bits <= NARROW_BITS else 32767)
    rounded = (units * (limit / largest)).round_().mul_(largest / limit)  # infinity turns into NaN here
    return rounded.masked_fill_(largest < 2.0**-100, 0).flatten(1)[:, : x.shape[1]]


@torch.no_grad()
def product_twin(x: Tensor, weight: Packed | Tensor, bias: Tensor | None = None) -> Tensor:
    _check_layer(weight, bias)
    out_features, in_features = weight.shape
    if x.shape[-1:] != (in_features,) or not x.is_floating_point() or x.device != weight.device:
        raise UsageError(
            f"Cannot multiply {x.dtype} {list(x.shape)} on {x.device} by a weight {list(weight.shape)} on "
            f"{weight.device}. Give floats whose last dimension is {in_features}, on the weight's device."
        )
    parts = weight.tensors().values() if isinstance(weight, Packed) else [weight]
    if any(part.numel() and not part.untyped_storage().nbytes() for part in parts):
        raise UsageError("The memory of a weight has been freed. Gather it before multiplying.")
    values = x.reshape(x.shape[:-1].numel(), in_features).float()
    if isinstance(weight, Packed) and not isinstance(weight.format, BlockFormat):  # those have no kernel to mirror
        values = round_activations(values, weight.format.bits)
    out = values.new_empty(len(values), out_features)
    step = max(1, TWIN_BLOCK // max(1, in_features))
    with torch.autocast(x.device.type, enabled=False):
        for start in range(0, out_features, step):
            stop = min(out_features, start + step)
            block = dequantize(weight.rows(start, stop)) if isinstance(weight, Packed) else weight[start:stop].float()
            out[:, start:stop] = values @ block.T
    if bias is not None:
        out += bias.float()
    return out.view(*x.shape[:-1], out_features).to(x.dtype)
