"""A job's progress on standard error: a bar on a terminal, plain lines in a log."""

import signal
import sys
import time
from contextlib import suppress
from datetime import timedelta
from typing import Self

from rich import progress
from rich.console import Console
from rich.table import Column
from rich.text import Text

from shardwise.cli.text import gigabytes
from shardwise.launch.events import Event, Note, Output, Progress
from shardwise.launch.stopping import Interrupted
from shardwise.launch.terminal import discard, printable, write

_LINES_IN_A_STAGE = 20
_SECONDS_BETWEEN_LINES = 60
_SECONDS_TO_FIRST_LINE = 10  # a shorter stage leaves only its name in a log


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Ctrl-C also ends a `| tee`, and the job has yet to save."""
        self.quiet = True


class Display:
    def __init__(self, console: Console | None = None) -> None:
        self._console = console or _Console(stderr=True)
        self._bar: progress.Progress | None = None
        self._stage, self._began, self._printed_at, self._printed_part = "", 0.0, 0.0, -1
        self._first_done = 0  # a resumed stage does not begin at 0
        self._next_line_at = 0.0
        self._notes: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with suppress(OSError):
            self._end_stage()

    def __call__(self, event: Event) -> None:
        if isinstance(event, Output):
            return _stream(event)
        with suppress(OSError):  # a terminal that has hung up must not keep the job from saving
            self._show(event)

    def _show(self, event: Progress | Note) -> None:
        if isinstance(event, Note):
            if event.text not in self._notes:
                self._notes.add(event.text)
                self._print(event.text)
            return
        now = time.monotonic()
        if event.stage != self._stage:
            self._end_stage()
            self._stage, self._began, self._printed_part, self._first_done = event.stage, now, -1, event.done
            self._next_line_at = now + _SECONDS_TO_FIRST_LINE
            self._begin_stage(event)
        figures = _figures(event, now - self._began, self._first_done)
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=event.done, figures=figures)
        if event.loss is not None and event.total:
            # A few lines stay on the screen, so that the loss can be seen to fall.
            part = event.done * _LINES_IN_A_STAGE // event.total
            if part > self._printed_part or (self._bar is None and now - self._printed_at > _SECONDS_BETWEEN_LINES):
                self._printed_part, self._printed_at = part, now
                self._print(f"  {figures}")
        elif figures and self._bar is None and now > self._next_line_at:
            self._next_line_at = now + min(_SECONDS_BETWEEN_LINES, now - self._began)
            self._print(f"  {figures}")

    def _begin_stage(self, event: Progress) -> None:
        self._print(event.stage)
        # With nothing to count, the line stays free for others' bars, such as a download's.
        if event.total and self._console.is_interactive:
            self._bar = progress.Progress(
                progress.SpinnerColumn(),
                progress.BarColumn(bar_width=None, table_column=Column(ratio=1)),
                progress.TextColumn("{task.fields[figures]}", markup=False),
                console=self._console,
                expand=True,
                transient=True,
                refresh_per_second=4,
            )
            self._bar.add_task(event.stage, total=event.total, figures="")
            self._bar.start()

    def _end_stage(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def _print(self, text: str) -> None:
        self._console.print(Text(printable(text)), soft_wrap=True)


def _stream(output: Output) -> None:
    stream = sys.stderr if output.is_aside else sys.stdout
    try:
        write(output.text, stream, end="")
    except BrokenPipeError:  # as after `| head`
        discard(stream)
        raise Interrupted(signal.SIGPIPE, ", as nobody reads the output.") from None


def _figures(event: Progress, seconds: float, first_done: int) -> str:
    if not event.total or not event.done:
        return ""
    total = f"{event.total:,}"
    parts = [f"{event.done / event.total:.0%}" if event.loss is None else f"{event.done:>{len(total)},}/{total}"]
    if event.loss is not None:
        parts.append(f"loss {event.loss:.3f}")
    if event.tokens_per_second is not None:
        parts.append(f"{event.tokens_per_second:,.0f} tokens/s")
    if event.peak_memory_bytes is not None:
        parts.append(gigabytes(event.peak_memory_bytes))
    if event.done > first_done or event.done == event.total:
        left = seconds * (event.total - event.done) / max(1, event.done - first_done)
        parts.append(f"{timedelta(seconds=round(left))} left")
    return "  ".join(parts)
