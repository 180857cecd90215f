"""Libraries' warnings, turned into a job's notes so that they are shown once and as plain text."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from shardwise.recipes.events import Note, Report


class _Forward(logging.Handler):
    def __init__(self, report: Report) -> None:
        super().__init__(logging.WARNING)
        self._report = report

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.ERROR:  # an error is also raised, and is told then
            self._report(Note(record.getMessage()))


@contextmanager
def warnings_as_notes(report: Report) -> Iterator[None]:
    logger, handler = logging.getLogger("shardwise"), _Forward(report)
    logger.addHandler(handler)
    # Some libraries give the root logger a handler, which would print each warning again.
    propagated, logger.propagate = logger.propagate, False
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: report(Note(f"Warning: {message}"))
            yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = propagated
