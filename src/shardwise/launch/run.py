"""Takes a request from its checks to its result: in this process, on new ranks, or on those of an outer launcher."""

import os
import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from shardwise.config.launchers import adopt_launcher_variables, has_a_place
from shardwise.errors import CheckpointError, ConfigError, ShardwiseError
from shardwise.launch.events import Note, Report, Request
from shardwise.launch.failure import JobFailed
from shardwise.launch.mailbox import Mailbox
from shardwise.launch.notes import warnings_as_notes
from shardwise.launch.scratch import scratch_folder
from shardwise.launch.signals import before_abrupt_exit, watching_signals
from shardwise.launch.stopping import Interrupted


def outer_rank() -> int | None:
    """The rank of this process, if a launcher started it."""
    adopt_launcher_variables()
    return int(os.environ["RANK"]) if has_a_place() else None


def run(
    request: Request, ranks: int | None, report: Report, tell: Callable[[Interrupted], None], alone: bool
) -> dict[str, Any]:
    """`tell` gets the reason for an abrupt exit. A job that runs `alone` ignores any launcher's variables."""
    with (
        watching_signals(report, tell),
        scratch_folder() as scratch,
        before_abrupt_exit(partial(shutil.rmtree, scratch, ignore_errors=True)),
        warnings_as_notes(report),
    ):
        if not alone and outer_rank() is not None:
            return _run_under_launcher(request, ranks, scratch, report)
        job = request.prepare(ranks or 1, scratch, report)  # whose quick checks come before torch is imported
        if ranks is not None and ranks > 1:
            from shardwise.launch.local import launch

            return launch(job, ranks, scratch, report)
        if not alone:
            from shardwise.comm import init_distributed

            init_distributed()
        return job(report)


def _run_under_launcher(request: Request, ranks: int | None, scratch: Path, report: Report) -> dict[str, Any]:
    world_size = int(os.environ["WORLD_SIZE"])
    if ranks not in (None, world_size):
        raise ConfigError(f"--ranks {ranks} contradicts the {world_size} ranks that torchrun started. Drop the flag.")
    from shardwise.comm import get_mesh, init_distributed

    init_distributed()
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
