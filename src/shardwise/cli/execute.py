"""Take a request from its checks to its printed result: in this process, on new ranks, or under torchrun."""

import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NoReturn, TextIO

import shardwise as sw
from shardwise.cli.display import Display
from shardwise.cli.failure import MISTAKE, Interrupted, JobFailed
from shardwise.cli.mailbox import Mailbox
from shardwise.cli.notes import warnings_as_notes
from shardwise.cli.text import json_line, printable
from shardwise.errors import ConfigError, DataError, ModelError
from shardwise.recipes.events import Note, Report, ignore
from shardwise.recipes.requests import Request


def execute(request: Request, ranks: int | None, as_json: bool, summarize: Callable[[dict[str, Any]], str]) -> None:
    outer_rank = int(os.environ["RANK"]) if {"RANK", "WORLD_SIZE"} <= os.environ.keys() else None
    try:
        with ExitStack() as stack:
            stack.enter_context(_signals_as_interrupts())
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="shardwise-job-")))
            report = ignore if outer_rank else stack.enter_context(Display())
            stack.enter_context(warnings_as_notes(report))
            if outer_rank is None:
                result = _run_here(request, ranks or 1, scratch, report)
            else:
                result = _run_under_torchrun(request, ranks, scratch, report)
    except KeyboardInterrupt as stop:
        number = stop.number if isinstance(stop, Interrupted) else signal.SIGINT
        if not outer_rank:
            _write(f"Stopped by {signal.Signals(number).name}.", sys.stderr)
        sys.exit(128 + number)
    except Exception as error:
        failure = JobFailed.from_error(error, outer_rank)
        _write(f"Error: {failure.explain()}", sys.stderr)
        sys.exit(failure.status)
    if not outer_rank:
        _write(json_line(result) if as_json else summarize(result), sys.stdout)


def _run_here(request: Request, ranks: int, scratch: Path, report: Report) -> dict[str, Any]:
    job = request.prepare(ranks, scratch, report)
    if ranks == 1:
        sw.init_distributed()
        return job(report)
    from shardwise.cli.launcher import launch

    return launch(job, ranks, scratch, report)


def _run_under_torchrun(request: Request, ranks: int | None, scratch: Path, report: Report) -> dict[str, Any]:
    world_size = int(os.environ["WORLD_SIZE"])
    if ranks not in (None, world_size):
        raise ConfigError(f"--ranks {ranks} contradicts the {world_size} ranks that torchrun started. Drop the flag.")
    from shardwise.comm import get_mesh

    sw.init_distributed()
    mesh = get_mesh()
    try:
        with mesh.together("preparing the job"):
            if mesh.local_rank == 0:
                Mailbox(scratch, "job").send(request.prepare(world_size, scratch, report))
    except (ConfigError, DataError, ModelError) as error:
        report(Note(f"Error: {error}"))
        mesh.sync("telling the error")  # torchrun would stop rank 0 as soon as another rank left
        sys.exit(MISTAKE)
    first_on_host = Path(mesh.share(str(scratch))[mesh.rank - mesh.local_rank])
    (job,) = Mailbox(first_on_host, "job").receive()
    return job(report)


@contextmanager
def _signals_as_interrupts() -> Iterator[None]:
    """Let SIGTERM and SIGHUP unwind like Ctrl-C, so that ranks are stopped and scratch files removed."""

    def interrupt(number: int, _: object) -> NoReturn:
        raise Interrupted(number)

    # An ignored signal stays ignored, or nohup would not work.
    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, interrupt)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def _write(text: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
