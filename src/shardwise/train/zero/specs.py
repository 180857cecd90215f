"""The shapes and dtypes of what a rank allocates for its parameters. `shardwise plan` adds up these same lists."""

import math
from collections.abc import Iterable

import torch

from shardwise.comm.buffers import Spec
from shardwise.kernels import wide_dtype
from shardwise.kernels.moments import BLOCK, MEAN, VARIANCE
from shardwise.train.zero.params import ShardedParam

MOMENT_CODES = {"exp_avg": MEAN, "exp_avg_sq": VARIANCE}


def whole_specs(params: Iterable[ShardedParam]) -> list[Spec]:
    return [(sharded.shape, sharded.dtype) for sharded in params]


def working_specs(params: Iterable[ShardedParam]) -> list[Spec]:
    return [(sharded.kept_shape, sharded.dtype) for sharded in params]


def chunk_specs(params: Iterable[ShardedParam]) -> list[Spec]:
    """What one rank has in an all-gather or a reduce-scatter, at any stage."""
    return [((sharded.rows.chunk,), sharded.dtype) for sharded in params]


def reduced_specs(trained: Iterable[ShardedParam], device: torch.device) -> list[Spec]:
    """The chunks as they travel in a reduce-scatter. NCCL sums in the dtype that it carries, so it gets fp32."""
    return widened(chunk_specs(trained)) if device.type == "cuda" else chunk_specs(trained)


def gradient_specs(trained: Iterable[ShardedParam]) -> list[Spec]:
    return widened(working_specs(trained))


def master_specs(trained: Iterable[ShardedParam]) -> list[Spec]:
    """Of those that are not their own master."""
    return gradient_specs(sharded for sharded in trained if sharded.needs_separate_master)


def moment_specs(trained: Iterable[ShardedParam]) -> list[Spec]:
    """Adam's two for each, side by side."""
    return [
        spec
        for sharded in trained
        for key in MOMENT_CODES
        for spec in (packed_specs(sharded, key) if sharded.packs_state else gradient_specs([sharded]))
    ]


def packed_specs(sharded: ShardedParam, key: str) -> list[Spec]:
    """A moment's codes and scales."""
    return [(sharded.kept_shape, MOMENT_CODES[key]), ((math.prod(sharded.kept_shape) // BLOCK,), torch.float32)]


def widened(specs: Iterable[Spec]) -> list[Spec]:
    return [(shape, wide_dtype(dtype)) for shape, dtype in specs]
