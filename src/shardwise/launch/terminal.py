"""Text that is safe to print."""

import os
import re
import sys
from typing import TextIO

# Control characters drive the terminal, direction overrides reorder a line, and lone surrogates cannot be encoded.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """File names, data and model output may hold anything: show escapes instead of obeying them."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def write(text: str, stream: TextIO, end: str = "\n") -> None:
    encoding = stream.encoding or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), file=stream, end=end, flush=True)


def write_aside(text: str) -> None:
    """To standard error, even if nobody reads that any more."""
    try:
        write(text, sys.stderr)
    except OSError:
        discard(sys.stderr)


def discard(stream: TextIO) -> None:
    """Or Python would try to write to it again at exit, and change the exit status."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
