# mypy: disable-error-code="no-untyped-def"
"""A Triton kernel for Adam on moments of 8 bits, in one pass. `kernels/moments.py` describes the codes."""

import triton
import triton.language as tl

BLOCKS = 16  # for each program


@triton.jit
def packed_adam(
    weight,
    grad,
    mean,
    mean_scales,
    variance,
    variance_scales,
    working,
    dither,
    count,
    grad_scale,
    l2,
    keep,
    gain1,
    beta2,
    gain2,
    step_size,
    root_correction,
    eps,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
):
    """`count` is that of the blocks. The numbers after it are `native.AdamSettings`."""
    blocks = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    lanes = tl.arange(0, BLOCK)[None, :]
    at, inside = blocks * BLOCK + lanes, blocks < count
    root = tl.load(mean + at, inside, other=0).to(tl.float32) * (1 / 127)
    m = root * tl.abs(root) * tl.load(mean_scales + blocks, inside, other=0.0)
    root = tl.load(variance + at, inside, other=0).to(tl.float32) * (1 / 255)
    v = root * root * (root * root) * tl.load(variance_scales + blocks, inside, other=0.0)

    w = tl.load(weight + at, inside, other=0.0)
    g = tl.load(grad + at, inside, other=0.0) * grad_scale + l2 * w
    m += gain1 * (g - m)
    v = v * beta2 + gain2 * g * g
    w = w * keep - step_size * m / (tl.sqrt(v) / root_correction + eps)
    tl.store(weight + at, w, inside)
    if working is not None:
        tl.store(working + at, w, inside)

    shift, tiny = tl.load(dither + lanes), 1.1754944e-38
    scale = tl.max(tl.abs(m), 1, keep_dims=True)
    code = tl.floor(tl.minimum(tl.sqrt(tl.abs(m) / tl.maximum(scale, tiny)) * 127 + shift, 127.0))
    tl.store(mean + at, tl.where(m < 0, -code, code).to(tl.int8), inside)
    tl.store(mean_scales + blocks, scale, inside)
    scale = tl.max(v, 1, keep_dims=True)
    code = tl.minimum(tl.sqrt(tl.sqrt(v / tl.maximum(scale, tiny))) * 255 + shift, 255.0)
    tl.store(variance + at, tl.maximum(code, tl.where(v > 0, 1.0, 0.0)).to(tl.int32).to(tl.uint8), inside)
    tl.store(variance_scales + blocks, scale, inside)
