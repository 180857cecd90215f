"""What native code prints, which no handler of Python's sees."""

from __future__ import annotations

import logging
import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_STDOUT = 1
_lock = threading.RLock()


@contextmanager
def printing_as_warnings() -> Iterator[None]:
    """tokenizers repeats a file's unknown keys on standard output, into a command's result and with their escapes."""
    if sys.__stdout__ is None:  # the descriptor is closed, or belongs to some file
        yield
        return
    with _lock, tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace", newline="\n") as printed:
        sys.__stdout__.flush()
        usual = os.dup(_STDOUT)
        try:
            os.dup2(printed.fileno(), _STDOUT)
            yield
        finally:
            os.dup2(usual, _STDOUT)
            os.close(usual)
            printed.seek(0)
            for line in dict.fromkeys(printed):
                logging.getLogger("shardwise").warning("While a tokenizer was read: %r", line.rstrip("\n"))
