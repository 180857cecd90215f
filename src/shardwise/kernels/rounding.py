"""`formats.quantize` and `formats.dequantize` in native code, which gives the same bytes."""

import ctypes

import torch
from torch import Tensor

from shardwise import formats
from shardwise.formats import Format, Packed
from shardwise.kernels.matrices import describe, is_native
from shardwise.kernels.native import library

COPIED_AT_ONCE = 1 << 18  # values of a weight that is transposed, or of another dtype


def quantize(weight: Tensor, format: Format, out: Packed | None = None) -> Packed:
    """A float matrix [out_features, in_features] in `format`, written into `out` if that is given."""
    out, native = formats.destination(weight, format, out), library()
    if native is None or not weight.is_cpu or not is_native(out) or format.positive:
        return formats.quantize(weight, format, out)
    spans = (ctypes.c_float * 8)(*formats.spans(format))
    rows, columns = out.shape
    step = max(1, rows if is_native(weight) else COPIED_AT_ONCE // max(1, columns))
    for start in range(0, rows, step):
        block, target = weight.detach()[start : start + step], out.rows(start, min(rows, start + step))
        if not is_native(block):
            block = block.float().resolve_neg().contiguous()
        source, written = ctypes.byref(describe(block)), ctypes.byref(describe(target))
        if not native.sw_quantize(source, written, spans, torch.get_num_threads()):
            formats.quantize(block, format, target)  # raises, with the reason
    return out


def dequantize(weight: Packed, dtype: torch.dtype = torch.float32) -> Tensor:
    """For training, which unpacks every matrix in each pass. A compiled graph gets the twin, which it can fuse."""
    if (
        torch.compiler.is_compiling()
        or dtype != torch.float32
        or (native := library()) is None
        or not is_native(weight)
    ):
        return formats.dequantize(weight, dtype)
    out = torch.empty(weight.shape, dtype=dtype, device="cpu")
    native.sw_dequantize(ctypes.byref(describe(weight)), out.data_ptr(), torch.get_num_threads())
    return out
