"""The shapes and dtypes of what a rank allocates for its parameters. `shardwise plan` adds up these same lists."""

from collections.abc import Iterable

from shardwise.comm.buffers import Spec
from shardwise.kernels import wide_dtype
from shardwise.train.zero.params import ShardedParam


def whole_specs(params: Iterable[ShardedParam]) -> list[Spec]:
    return [(sharded.shape, sharded.dtype) for sharded in params]


def working_specs(params: Iterable[ShardedParam]) -> list[Spec]:
    return [(sharded.kept_shape, sharded.dtype) for sharded in params]


def chunk_specs(params: Iterable[ShardedParam]) -> list[Spec]:
    """What one rank has in an all-gather or a reduce-scatter, at any stage."""
    return [((sharded.rows.chunk,), sharded.dtype) for sharded in params]


def gradient_specs(trained: Iterable[ShardedParam]) -> list[Spec]:
    return widened(working_specs(trained))


def master_specs(trained: Iterable[ShardedParam]) -> list[Spec]:
    """Of those that are not their own master."""
    return gradient_specs(sharded for sharded in trained if sharded.needs_separate_master)


def moment_specs(trained: Iterable[ShardedParam]) -> list[Spec]:
    """Adam's two for each, side by side."""
    return [spec for spec in gradient_specs(trained) for _ in range(2)]


def widened(specs: Iterable[Spec]) -> list[Spec]:
    return [(shape, wide_dtype(dtype)) for shape, dtype in specs]
