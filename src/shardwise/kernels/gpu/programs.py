# mypy: disable-error-code="no-untyped-def"
"""Triton kernels for `x W^T + bias` with weights of 4 or 8 bits. Sums and scales are in float32.

A unit is 32 codes of one group. At 4 bits, its byte i holds code i below and code i + 16 above. Row numbers are
64-bit before they meet a stride, since a matrix may pass 2**31 bytes.
"""

import triton
import triton.language as tl


@triton.jit
def _scale_and_zero(scales, zeros, scales_stride, zeros_stride, output, group, mask, BITS: tl.constexpr):
    scale = tl.load(scales + output * scales_stride + group, mask, other=0.0).to(tl.float32)
    if zeros is None:
        zero = tl.full(scale.shape, 1 << (BITS - 1), tl.float32)
    else:
        zero = tl.load(zeros + output * zeros_stride + group, mask, other=0).to(tl.float32)
    return scale, zero


@triton.jit(do_not_specialize=["rows"])
def few_rows(
    x,
    codes,
    scales,
    zeros,
    bias,
    out,
    rows,
    outputs,
    inputs,
    x_stride,
    codes_stride,
    scales_stride,
    zeros_stride,
    BITS: tl.constexpr,
    GROUP_UNITS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    UNITS: tl.constexpr,
):
    """A program gives one row's `OUTPUTS` outputs. Neighbours read the same weights, and so find them in the cache."""
    row = (tl.program_id(0) % rows).to(tl.int64)
    output = (tl.program_id(0) // rows).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)
    place = tl.arange(0, 16)
    sums = tl.zeros((OUTPUTS, UNITS), tl.float32)
    for first in range(0, tl.cdiv(inputs, 32), UNITS):
        unit = first + tl.arange(0, UNITS)
        mask = (output < outputs)[:, None] & (unit * 32 < inputs)[None, :]
        group = (unit // GROUP_UNITS)[None, :]
        scale, zero = _scale_and_zero(scales, zeros, scales_stride, zeros_stride, output[:, None], group, mask, BITS)
        at = codes + output[:, None, None] * codes_stride + (unit[:, None] * (4 * BITS) + place[None, :])[None, :, :]
        early = tl.load(at, mask[:, :, None], other=0)
        if BITS == 8:
            late = tl.load(at + 16, mask[:, :, None], other=0)
        else:
            late = early >> 4
            early = early & 15
        column = unit[:, None] * 32 + place[None, :]
        x_early = tl.load(x + row * x_stride + column, column < inputs, other=0.0).to(tl.float32)
        x_late = tl.load(x + row * x_stride + column + 16, column + 16 < inputs, other=0.0).to(tl.float32)
        terms = (early.to(tl.float32) - zero[:, :, None]) * x_early[None, :, :]
        terms += (late.to(tl.float32) - zero[:, :, None]) * x_late[None, :, :]
        sums += tl.sum(terms, 2) * scale
    total = tl.sum(sums, 1)
    if bias is not None:
        total += tl.load(bias + output, output < outputs, other=0.0).to(tl.float32)
    tl.store(out + row * outputs + output, total.to(out.dtype.element_ty), output < outputs)


@triton.jit(do_not_specialize=["rows"])
def blocked(
    x,
    codes,
    scales,
    zeros,
    bias,
    out,
    rows,
    outputs,
    inputs,
    x_stride,
    codes_stride,
    scales_stride,
    zeros_stride,
    BITS: tl.constexpr,
    GROUP_UNITS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """A program gives a block. `code - zero` is exact in 16-bit floats, so scaling after `dot` rounds no weight."""
    row_blocks = tl.cdiv(rows, ROWS)
    row = (tl.program_id(0) % row_blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    output = (tl.program_id(0) // row_blocks).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)
    has_row, has_output = row < rows, output < outputs
    place = tl.arange(0, 32)
    total = tl.zeros((ROWS, OUTPUTS), tl.float32)
    for unit in range(0, tl.cdiv(inputs, 32)):
        column = unit * 32 + place
        mask = has_row[:, None] & (column < inputs)[None, :]
        values = tl.load(x + row[:, None] * x_stride + column[None, :], mask, other=0.0)
        group = unit // GROUP_UNITS
        scale, zero = _scale_and_zero(scales, zeros, scales_stride, zeros_stride, output, group, has_output, BITS)
        byte = unit * (4 * BITS) + place % (4 * BITS)
        code = tl.load(codes + output[None, :] * codes_stride + byte[:, None], has_output[None, :], other=0)
        if BITS == 4:
            code = tl.where(place[:, None] < 16, code & 15, code >> 4)
        centered = (code.to(tl.float32) - zero[None, :]).to(values.dtype)
        total += tl.dot(values, centered, input_precision="ieee") * scale[None, :]
    if bias is not None:
        total += tl.load(bias + output, has_output, other=0.0).to(tl.float32)[None, :]
    at = out + row[:, None] * outputs + output[None, :]
    tl.store(at, total.to(out.dtype.element_ty), has_row[:, None] & has_output[None, :])
