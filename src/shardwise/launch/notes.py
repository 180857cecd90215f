"""Libraries' logs and warnings as plain text, and ours as a job's notes, which are shown once."""

import logging
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from shardwise.launch.events import Note, Report
from shardwise.launch.terminal import printable, write_aside


class _Forward(logging.Handler):
    def __init__(self, report: Report) -> None:
        super().__init__(logging.WARNING)
        self._report = report

    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "for_rank_0", False):  # which would have shown it
            write_aside(record.getMessage())
        elif record.levelno < logging.ERROR:  # an error is also raised, and is told then
            self._report(Note(record.getMessage()))


class _PlainRecord(logging.LogRecord):
    """Libraries repeat what they find in a model's files, through handlers of their own."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.exc_info:
            self.exc_text = printable("".join(traceback.format_exception(*self.exc_info)).rstrip("\n"))

    def getMessage(self) -> str:
        return printable(super().getMessage())


@contextmanager
def warnings_as_notes(report: Report) -> Iterator[None]:
    logger, handler = logging.getLogger("shardwise"), _Forward(report)
    logger.addHandler(handler)
    # Some libraries give the root logger a handler, which would print each warning again.
    propagated, logger.propagate = logger.propagate, False
    usual_records = logging.getLogRecordFactory()
    logging.setLogRecordFactory(_PlainRecord)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: report(Note(f"Warning: {message}"))
            yield
    finally:
        logging.setLogRecordFactory(usual_records)
        logger.removeHandler(handler)
        logger.propagate = propagated
