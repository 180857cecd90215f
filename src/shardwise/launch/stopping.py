"""A request to stop, which a job that can save puts off until it has."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager


class Interrupted(KeyboardInterrupt):
    """A signal stopped the job. `detail` follows the signal's name in the message."""

    def __init__(self, number: int, detail: str = ".") -> None:
        super().__init__(number, detail)
        self.number, self.detail = number, detail

    def __str__(self) -> str:
        return f"Stopped by {signal.Signals(self.number).name}{self.detail}"


class StopRequest:
    """Signal handlers call `ask`. The job reads `number` between its steps."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.number = 0  # of the first signal
        self.notice: str | None = None  # for the user, while the stop is put off
        self.settled = False  # the work is saved and the job is leaving, so hurrying it gains nothing
        self._deferred = False

    def ask(self, number: int) -> None:
        if not self.number:
            self.number = number
            if not self._deferred:
                raise Interrupted(number)

    @contextmanager
    def deferred(self, notice: str | None = None) -> Iterator[None]:
        """In this block a signal only sets `number`. One that the block has not acted on is raised at its end."""
        self._deferred, self.notice = True, notice
        try:
            yield
        finally:
            self._deferred, self.notice = False, None
        if self.number:
            raise Interrupted(self.number)


stop_request = StopRequest()  # one for the process, as signals are
