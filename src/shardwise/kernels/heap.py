"""The C library's heap, where torch's CPU tensors of up to 32 MB live."""

import ctypes
from contextlib import suppress


def trim_heap() -> None:
    """glibc keeps what was freed until it is asked, and small lasting objects keep it from reusing the gaps."""
    with suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
