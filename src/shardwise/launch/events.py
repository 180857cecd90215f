"""A job, and what it tells its caller while it runs."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol


@dataclass(frozen=True)
class Progress:
    stage: str
    done: int = 0
    total: int | None = None
    loss: float | None = None
    tokens_per_second: float | None = None
    peak_memory_bytes: int | None = None


@dataclass(frozen=True)
class Note:
    text: str


@dataclass(frozen=True)
class Output:
    """A piece of the result, shown at once and with no line break added."""

    text: str
    is_aside: bool = False  # it is about the result, so it goes where the progress goes


Event = Progress | Note | Output
Report = Callable[[Event], None]
Job = Callable[[Report], dict[str, Any]]  # each rank calls it, and rank 0's result counts
Launch = Callable[[Job, int, Path, Report], dict[str, Any]]  # runs a job on so many new ranks, with a scratch folder


class Request(Protocol):
    def prepare(self, ranks: int, scratch: Path, report: Report) -> Job:
        """Runs once on each host. The job may read what this leaves in `scratch`."""


class Stage:
    """Counts small pieces of work, and reports a few times a second."""

    def __init__(self, name: str, total: int, report: Report) -> None:
        self._name, self._total, self._report = name, total, report
        self._done, self._reported_at = 0, time.monotonic()
        report(Progress(name, 0, total))

    def advance(self, amount: int) -> None:
        self._done += amount
        if (now := time.monotonic()) - self._reported_at > 0.1:
            self._reported_at = now
            self._report(Progress(self._name, self._done, self._total))


def ignore(event: Event) -> None:
    """The `Report` of a rank that shows nothing."""
