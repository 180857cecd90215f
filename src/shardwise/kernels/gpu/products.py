"""Chooses between a Triton kernel and its twin. Unlike the CPU's kernels, both leave activations in floats."""

import functools
import importlib.util
import logging
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from shardwise.errors import UsageError
from shardwise.formats import UNIT, BlockFormat, Packed, dequantize, row_blocks

FEW_ROWS = 4  # up to here each row reads the weights for itself
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_LIMIT = 0.02  # of the largest output: above bfloat16's and TF32's rounding, far below a misread weight
_MOST_TRIED = 67  # rows: more than the largest block
_trusted: dict[tuple[Any, ...], bool] = {}  # by kind of product


class Launch(NamedTuple):
    kernel: Any
    programs: int
    arguments: tuple[Any, ...]
    constants: dict[str, int]


@torch.no_grad()
def gpu_product(x: Tensor, weight: Packed, bias: Tensor | None = None) -> Tensor:
    """[..., in_features] to [..., out_features], in the dtype of `x`. It records no gradient."""
    _check(x, weight, bias)
    if not _suits_triton(x, weight):
        return blockwise_product(x, weight, bias)
    kind = x.device, x.dtype, weight.format, weight.shape, bias is None, _block_rows(x.shape[:-1].numel())
    if kind not in _trusted and not (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        _trusted[kind] = _matches_twin(x, weight, bias)
    return (triton_product if _trusted.get(kind) else blockwise_product)(x, weight, bias)


def blockwise_product(x: Tensor, weight: Packed, bias: Tensor | None = None) -> Tensor:
    """The twin. It holds one block of the weight in floats at a time."""
    out = x.new_empty(*x.shape[:-1], weight.out_features)
    with torch.autocast(x.device.type, enabled=False):
        for start, stop in row_blocks(*weight.shape, weight.device):
            added = None if bias is None else bias[start:stop].to(x.dtype)
            out[..., start:stop] = functional.linear(x, dequantize(weight.rows(start, stop), x.dtype), added)
    return out


def triton_product(x: Tensor, weight: Packed, bias: Tensor | None = None) -> Tensor:
    out = x.new_empty(*x.shape[:-1], weight.out_features)
    launch = plan_launch(x, weight, bias, out)
    with torch.cuda.device_of(x):  # Triton launches on the current device
        launch.kernel[(launch.programs,)](*launch.arguments, **launch.constants)
    return out


def plan_launch(x: Tensor, weight: Packed, bias: Tensor | None, out: Tensor) -> Launch:
    from shardwise.kernels.gpu import programs

    x = _dense_rows(x.resolve_neg().reshape(-1, weight.in_features))
    codes, scales = _dense_rows(weight.codes), _dense_rows(weight.scales)
    zeros = None if weight.zeros is None else _dense_rows(weight.zeros)
    tensors = x, codes, scales, zeros, None if bias is None else bias.resolve_neg().contiguous(), out
    strides = [0 if tensor is None else tensor.stride(0) for tensor in (x, codes, scales, zeros)]
    rows = min(_block_rows(len(x)), 16 if x.dtype is torch.float32 else 64)  # more in float32 would spill registers
    if rows == 1:
        kernel, constants = programs.few_rows, {"OUTPUTS": 8, "UNITS": 16}
    else:
        kernel, constants = programs.blocked, {"OUTPUTS": 64, "ROWS": rows}
    constants |= {"BITS": weight.format.bits, "GROUP_UNITS": weight.format.group_size // UNIT}
    count = -(-len(x) // rows) * -(-weight.out_features // constants["OUTPUTS"])
    return Launch(kernel, count, (*tensors, len(x), *weight.shape, *strides), constants)


def _block_rows(rows: int) -> int:
    return 1 if rows <= FEW_ROWS else 16 if rows <= 32 else 64


def _dense_rows(matrix: Tensor) -> Tensor:
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def _suits_triton(x: Tensor, weight: Packed) -> bool:
    is_covered = weight.format.bits in (4, 8) and not isinstance(weight.format, BlockFormat)
    is_covered = is_covered and x.dtype in _DTYPES and type(x) is Tensor
    return is_covered and x.numel() > 0 and weight.out_features > 0 and _has_triton(x.device.type)


@functools.cache
def _has_triton(device_type: str) -> bool:
    return device_type == "cuda" and importlib.util.find_spec("triton") is not None


def _matches_twin(like: Tensor, weight: Packed, bias: Tensor | None) -> bool:
    """Triton compiles anew for each card, so a kernel is tried there. A caller's input might be zeros, or NaN."""
    rows = min(like.shape[:-1].numel(), _MOST_TRIED)
    x = torch.arange(rows * weight.in_features, dtype=torch.float32, device=like.device).square_().sin_()
    x = x.add_(0.1).view(rows, -1).to(like.dtype)
    expected = blockwise_product(x.float(), weight, bias)
    try:
        if (triton_product(x, weight, bias) - expected).abs().max() <= _LIMIT * expected.abs().max():
            return True
        fault = "gave another result than PyTorch"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # as without a C compiler, which Triton needs for its launcher
        fault = f"raised {type(error).__name__}: {error}"
    message = "Weights %s are dequantized for their products, which is slower, because the Triton kernel %s"
    logging.getLogger("shardwise").warning(message, list(weight.shape), fault)
    return False


def _check(x: Tensor, weight: Packed, bias: Tensor | None) -> None:
    if x.shape[-1:] != (weight.in_features,) or not x.is_floating_point() or x.device != weight.device:
        raise UsageError(
            f"This layer takes floats with {weight.in_features} features on {weight.device}, not {x.dtype} "
            f"{list(x.shape)} on {x.device}. Check its input."
        )
    if bias is not None and (bias.shape, bias.device) != ((weight.out_features,), weight.device):
        raise UsageError(
            f"This layer's bias is {list(bias.shape)} on {bias.device}. Give it {weight.out_features} values on "
            f"{weight.device}."
        )
    held = (x, *weight.tensors().values(), *([] if bias is None else [bias]))
    if any(tensor.numel() and not tensor.untyped_storage().nbytes() for tensor in held):
        raise UsageError("The memory of a weight, a bias or an input has been freed. Gather it before multiplying.")
