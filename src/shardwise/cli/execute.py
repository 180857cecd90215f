"""Take a request from its checks to its printed result: in this process, on new ranks, or under torchrun."""

import os
import shutil
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import shardwise as sw
from shardwise.cli.display import Display
from shardwise.cli.text import json_line
from shardwise.config.launchers import adopt_launcher_variables
from shardwise.errors import CheckpointError, ConfigError, ShardwiseError
from shardwise.launch.events import Job, Note, Report, ignore
from shardwise.launch.failure import MISTAKE, JobFailed
from shardwise.launch.mailbox import Mailbox
from shardwise.launch.notes import warnings_as_notes
from shardwise.launch.scratch import scratch_folder
from shardwise.launch.signals import before_abrupt_exit, watching_signals
from shardwise.launch.stopping import Interrupted
from shardwise.launch.terminal import write


class Request(Protocol):
    def prepare(self, ranks: int, scratch: Path, report: Report) -> Job:
        """Runs once on each host. The job may read what this leaves in `scratch`."""


def execute(
    request: Request, ranks: int | None, as_json: bool, summarize: Callable[[dict[str, Any]], str], alone: bool = False
) -> dict[str, Any]:
    """A job that runs `alone` joins no process group, whatever a launcher has left in the environment."""
    try:
        if not alone:
            adopt_launcher_variables()
    except ConfigError as error:
        _complain(f"Error: {error}")
        sys.exit(MISTAKE)
    outer_rank = int(os.environ["RANK"]) if not alone and {"RANK", "WORLD_SIZE"} <= os.environ.keys() else None
    display = Display()
    report = ignore if outer_rank else display

    def tell(stop: Interrupted) -> None:
        if not outer_rank:
            _complain(str(stop))

    try:
        with ExitStack() as stack:
            stack.enter_context(watching_signals(report, tell))
            scratch = stack.enter_context(scratch_folder("job"))
            stack.enter_context(before_abrupt_exit(partial(shutil.rmtree, scratch, ignore_errors=True)))
            stack.enter_context(before_abrupt_exit(stack.enter_context(display).close))
            stack.enter_context(warnings_as_notes(report))
            if alone:
                result = request.prepare(1, scratch, report)(report)
            elif outer_rank is None:
                result = _run_here(request, ranks or 1, scratch, report)
            else:
                result = _run_under_torchrun(request, ranks, scratch, report)
    except Interrupted as stop:
        tell(stop)
        sys.exit(128 + stop.number)
    except Exception as error:
        failure = JobFailed.from_error(error, outer_rank)
        _complain(f"Error: {failure.explain()}")
        sys.exit(failure.status)
    if not outer_rank and (text := json_line(result) if as_json else summarize(result)):
        write(text, sys.stdout)
    return result


def _run_here(request: Request, ranks: int, scratch: Path, report: Report) -> dict[str, Any]:
    job = request.prepare(ranks, scratch, report)
    if ranks == 1:
        sw.init_distributed()
        return job(report)
    from shardwise.launch.local import launch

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
            if mesh.rank == mesh.first_on_host:
                Mailbox(scratch, "job").send(request.prepare(world_size, scratch, report))
        first_on_host = Path(mesh.share(str(scratch))[mesh.first_on_host])
        (job,) = Mailbox(first_on_host, "job").receive()
        return job(report)
    except ShardwiseError as error:
        if not isinstance(error, CheckpointError) and not getattr(error, "raised_on_all_ranks", False):
            raise
        failure = JobFailed.from_error(error)
        report(Note(f"Error: {failure.message}"))
        mesh.barrier("telling the error")  # torchrun would stop rank 0 as soon as another rank left
        sys.exit(failure.status)


def _complain(text: str) -> None:
    try:
        write(text, sys.stderr)
    except OSError:  # nobody reads it any more; Python would try again at exit, and change the exit status
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
