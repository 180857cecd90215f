"""Describes a weight to native code, after checking everything that the pointers rely on."""

import ctypes
from ctypes import c_int32, c_int64, c_void_p

import torch
from torch import Tensor

from shardwise.errors import UsageError
from shardwise.formats import BlockFormat, Packed
from shardwise.kernels.native import DTYPE_CODES

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
ORDINARY = (Tensor, torch.nn.Parameter)  # a subclass may have no memory of its own


class Matrix(ctypes.Structure):
    """`struct matrix` in product.h. It holds no reference: the caller keeps the weight alive and in place."""

    _fields_ = (
        *((name, c_void_p) for name in ("data", "scales", "zeros")),
        *((name, c_int64) for name in ("rows", "columns", "data_stride", "scale_stride", "zero_stride")),
        *((name, c_int32) for name in ("bits", "group_size", "dtype")),
    )


def is_native(weight: Packed | Tensor) -> bool:
    """Whether `describe` takes the weight."""
    if isinstance(weight, Packed):
        weight.check()  # again, because a tensor can change its shape in place
        return not isinstance(weight.format, BlockFormat) and all(map(_has_plain_rows, weight.tensors().values()))
    return weight.dtype in FLOATS and _has_plain_rows(weight)


def _has_plain_rows(tensor: Tensor) -> bool:
    if type(tensor) not in ORDINARY or tensor.layout != torch.strided:
        return False
    if not tensor.is_cpu or tensor.dim() != 2 or tensor.is_neg():
        return False
    rows, columns = tensor.shape
    if not rows or not columns:
        return True
    end = tensor.storage_offset() + (rows - 1) * tensor.stride(0) + columns
    in_memory = end * tensor.element_size() <= tensor.untyped_storage().nbytes()  # a sharded weight may be freed
    return in_memory and (columns == 1 or tensor.stride(1) == 1)


def describe(weight: Packed | Tensor) -> Matrix:
    if not is_native(weight):
        raise UsageError(
            "The CPU kernels need a packed, float32, bfloat16 or float16 matrix in the CPU's memory, each of whose "
            "rows is contiguous. Move or copy the weight."
        )
    rows, columns = weight.shape
    if isinstance(weight, Tensor):
        stride = weight.stride(0) * weight.element_size()
        return Matrix(weight.data_ptr(), None, None, rows, columns, stride, 0, 0, 0, 0, DTYPE_CODES[weight.dtype])
    codes, scales, zeros = weight.codes, weight.scales, weight.zeros
    pointers = codes.data_ptr(), scales.data_ptr(), None if zeros is None else zeros.data_ptr()
    strides = codes.stride(0), 2 * scales.stride(0), 0 if zeros is None else zeros.stride(0)
    return Matrix(*pointers, rows, columns, *strides, weight.format.bits, weight.format.group_size, 0)
