"""Random directions that depend only on the seed and a weight's logical name and indices, so on no mesh or device."""

from __future__ import annotations

import functools
import math

import numpy as np
import torch
import xxhash
from torch import Tensor

from shardwise.quant.curvature.weights import Weight


def _generator(weight: Weight, seed: int, purpose: object) -> np.random.Generator:
    return np.random.default_rng(xxhash.xxh3_128_intdigest(f"{seed} {purpose} {weight.name}".encode()))


def start_vector(weight: Weight, seed: int) -> Tensor:
    """Normal, since signs alone can be exactly orthogonal to an eigenvector."""
    values = _generator(weight, seed, "start").standard_normal(math.prod(weight.logical_shape), dtype=np.float32)
    return weight.local_of(torch.from_numpy(values).view(weight.logical_shape))


def signs(weight: Weight, seed: int, probe: int, size: float, dtype: torch.dtype) -> Tensor:
    """`size` or `-size` in each element. Cheap enough to make again each time, so no probe is ever held whole."""
    count, device = math.prod(weight.logical_shape), weight.param.device
    words = _generator(weight, seed, probe).bit_generator.random_raw(-(-count // 64))
    codes = torch.from_numpy(words.view(np.uint8)).to(device).int()
    values = (_signs_of_bytes(device) * size).to(dtype).index_select(0, codes)
    return weight.local_of(values.view(-1)[:count].view(weight.logical_shape))


@functools.cache
def _signs_of_bytes(device: torch.device) -> Tensor:
    bits = torch.arange(256, device=device)[:, None] >> torch.arange(8, device=device) & 1
    return bits.double() * 2 - 1
