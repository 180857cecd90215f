"""A switch for passes that are differentiated twice, and so must be made of ordinary operations."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from shardwise.torch_internals import in_forward_ad, in_func_transform

_plain = ContextVar("plain", default=False)


@contextmanager
def plain_pass() -> Iterator[None]:
    """In this block nothing is compiled, recomputed, fused or put off."""
    token = _plain.set(True)
    try:
        yield
    finally:
        _plain.reset(token)


def is_plain_pass() -> bool:
    """Also under a transform of `torch.func`, and where the script itself compiles or traces the model."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return True
    return _plain.get() or in_func_transform() or in_forward_ad()
