"""Adam's moments in 8 bits, with an fp32 scale for each block of 64, and Adam's update on them.

A mean is `scale * (code / 127) ** 2`, with the code's sign, and a variance `scale * (code / 255) ** 4`: so both reach
about as far below their block's largest. A step moves a variance by less than one code, so the update rounds with a
dither, which depends only on the step and on the place in a block. No mesh changes it.
"""

import ctypes
import functools
import logging
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise.kernels import native
from shardwise.kernels.adam import AdamRule, AdamShard, adam_step_twin, native_settings

BLOCK = 64
MEAN, VARIANCE = torch.int8, torch.uint8  # the codes' dtype tells the two apart
_AT_ONCE = 1 << 22  # bounds the twin's temporaries


class PackedShard(NamedTuple):
    weight: Tensor
    grad: Tensor
    mean: Tensor
    mean_scales: Tensor
    variance: Tensor
    variance_scales: Tensor
    working: Tensor | None = None


def unpack(codes: Tensor, scales: Tensor) -> Tensor:
    roots = codes.reshape(-1, BLOCK) * (1 / 127 if codes.dtype == MEAN else 1 / 255)
    shares = roots * roots.abs() if codes.dtype == MEAN else roots.square_().square_()
    return shares.float().mul_(scales.reshape(-1, 1)).view(codes.shape)


def pack(values: Tensor, codes: Tensor, scales: Tensor, dither: Tensor | float = 0.5) -> None:
    """Without a dither it rounds to nearest, and so undoes `unpack`."""
    blocks = values.reshape(-1, BLOCK).float()
    shares = blocks.abs()
    largest = shares.amax(1, keepdim=True)
    roots = shares.mul_(1 / largest.clamp(min=torch.finfo(torch.float32).tiny)).sqrt_()
    if codes.dtype == MEAN:
        rounded = roots.mul_(127).add_(dither).floor_().clamp_(max=127).copysign_(blocks)
    else:  # a variance that became zero would make the next update huge
        rounded = roots.sqrt_().mul_(255).add_(dither).floor_().clamp_(max=255).maximum((blocks > 0).float())
    codes.copy_(rounded.view(codes.shape))
    scales.copy_(largest.view(scales.shape))


def dither_at(step: int, device: torch.device) -> Tensor:
    """In [0, 1), and spread evenly over the steps."""
    turns = torch.arange(BLOCK, dtype=torch.float64, device=device) * 2**0.5 + step * (5**0.5 - 1) / 2
    return turns.frac().float() * 0.999


def packed_adam_step(shards: list[PackedShard], rule: AdamRule, grad_scale: float) -> None:
    """As `adam_step`."""
    library, shards = native.library(), [shard for shard in shards if shard.weight.numel()]
    if not shards:
        return
    dither = dither_at(rule.step, shards[0].weight.device)
    settings = native_settings(rule, grad_scale)
    for shard in shards:
        dtype, numel = (shard.weight if shard.working is None else shard.working).dtype, shard.weight.numel()
        if shard.weight.is_cuda and _trusts_triton(shard.weight.device, dtype):
            packed_adam_step_in_triton(shard, settings, dither)
        elif library is not None and _is_plain(shard):
            pointers = [None if tensor is None else tensor.data_ptr() for tensor in (*shard, dither)]
            options = native.DTYPE_CODES[dtype], numel, torch.get_num_threads()
            library.sw_packed_adam(ctypes.byref(settings), *pointers, *options)
        else:
            packed_adam_step_twin(shard, rule, grad_scale, dither)


def packed_adam_step_in_triton(shard: PackedShard, settings: native.AdamSettings, dither: Tensor) -> None:
    from shardwise.kernels.gpu.adam import BLOCKS, packed_adam

    count, numbers = shard.mean_scales.numel(), [getattr(settings, name) for name, *_ in settings._fields_]
    with torch.cuda.device_of(shard.weight):
        packed_adam[(-(-count // BLOCKS),)](*shard, dither, count, *numbers, BLOCK=BLOCK, BLOCKS=BLOCKS)


def triton_matches_twin(device: torch.device, dtype: torch.dtype) -> bool:
    """Over two steps, from zero moments and then from packed ones. `dtype` is that of the working weights."""
    values = torch.arange(33 * BLOCK, dtype=torch.float32, device=device).square_().sin_()

    def fresh() -> PackedShard:
        parts = [each for kind in (MEAN, VARIANCE) for each in (torch.zeros_like(values, dtype=kind), values[:33] * 0)]
        working = None if dtype == torch.float32 else values.to(dtype)
        return PackedShard(values.clone(), values**3, *parts, working=working)  # type: ignore[misc]

    ours, theirs = fresh(), fresh()
    for step in 1, 2:
        rule, dither = AdamRule(0.1, 0.9, 0.999, 1e-3, 0.1, True, step), dither_at(step, device)
        packed_adam_step_in_triton(ours, native_settings(rule, 1.0), dither)
        packed_adam_step_twin(theirs, rule, 1.0, dither)
    pairs = [(a.float(), b.float()) for a, b in zip(ours, theirs, strict=True) if a is not None and b is not None]
    return all(bool((a - b).abs().max() <= 0.01 * b.abs().max()) for a, b in pairs)


@functools.cache
def _trusts_triton(device: torch.device, dtype: torch.dtype) -> bool:
    """Triton compiles anew for each card, so the kernel is tried there."""
    try:
        fault = None if triton_matches_twin(device, dtype) else "gave another result than PyTorch"
    except Exception as error:  # as without Triton, or without the C compiler that it needs
        fault = f"raised {type(error).__name__}: {error}"
    if fault is not None:
        logging.getLogger("shardwise").warning("The 8-bit update is slower, because its Triton kernel %s", fault)
    return fault is None


def packed_adam_step_twin(shard: PackedShard, rule: AdamRule, grad_scale: float, dither: Tensor) -> None:
    for weight, grad, mean, mean_scales, variance, variance_scales, *working in in_parts(shard, _AT_ONCE):
        moments = unpack(mean, mean_scales), unpack(variance, variance_scales)
        adam_step_twin([AdamShard(weight, grad, *moments, *working)], rule, grad_scale)
        pack(moments[0], mean, mean_scales, dither)
        pack(moments[1], variance, variance_scales, dither)


def in_parts(shard: AdamShard | PackedShard, length: int) -> list[tuple[Tensor, ...]]:
    """Matching flat views of its tensors, of `length` elements of the weight each. That is a multiple of a block."""
    tensors, whole = [tensor for tensor in shard if tensor is not None], shard.weight.numel()
    if whole <= length:  # a view of an offloaded tensor is slow to make
        return [tuple(tensors)]
    return list(zip(*(each.view(-1).split(length * each.numel() // whole) for each in tensors), strict=True))


def _is_plain(shard: PackedShard) -> bool:
    numel, wide = shard.weight.numel(), torch.float32
    kinds = (wide, numel), (wide, numel), (MEAN, numel), (wide, numel / BLOCK), (VARIANCE, numel), (wide, numel / BLOCK)
    is_plain = all(native.is_plain(tensor, *kind) for tensor, kind in zip(shard, kinds, strict=False))  # type: ignore[arg-type]
    return is_plain and (shard.working is None or native.is_plain_half(shard.working, numel))
