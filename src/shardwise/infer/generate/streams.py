"""When `generate` fails, a thread that reads its stream must not wait for ever."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any


@contextmanager
def ending_on_error(streamer: Any) -> Iterator[None]:
    """If these are nested, only the innermost ends the stream."""
    try:
        yield
    except Exception as error:
        if streamer is not None and not getattr(error, "has_ended_stream", False):
            error.has_ended_stream = True  # type: ignore[attr-defined]
            with suppress(Exception):  # the streamer may be what failed
                streamer.end()
        raise
