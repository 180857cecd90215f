"""Has an out-of-memory error say what to do about it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from shardwise.errors import ShardwiseError

_ADVICE = (
    "`shardwise plan MODEL --ranks N --memory SIZE` finds the stage, micro-batch, recomputation and offload that fit."
)
# CUDA's, the CPU allocator's on Linux and on Windows, and Python's as another rank tells of it.
_SIGNS = ("out of memory", "can't allocate memory", "not enough memory", "failed with MemoryError")


class SharedOutOfMemory(ShardwiseError, torch.OutOfMemoryError, MemoryError):
    """One rank's lack of memory in a collective call, as all ranks raise it. A handler for any of its kinds gets it."""

    raised_on_all_ranks = True


@contextmanager
def pointing_to_plan() -> Iterator[None]:
    """The error keeps its type and its single argument, by which Accelerate's batch-size finder knows it."""
    try:
        yield
    except (RuntimeError, MemoryError, ShardwiseError) as error:
        text = str(error)
        lacking = isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in text for sign in _SIGNS)
        if not lacking or "shardwise plan" in text:
            raise
        text = f"{text}\n{_ADVICE}".lstrip()
        if type(error) is ShardwiseError and getattr(error, "raised_on_all_ranks", False):
            raise SharedOutOfMemory(text) from error.__cause__
        error.args = (text,)
        raise
