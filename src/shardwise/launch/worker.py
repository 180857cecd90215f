"""One rank that `--ranks` started: python -m shardwise.launch.worker SCRATCH"""

import os
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import NoReturn

from shardwise.launch.events import ignore
from shardwise.launch.failure import JobFailed
from shardwise.launch.mailbox import Mailbox
from shardwise.launch.notes import warnings_as_notes
from shardwise.launch.signals import watching_signals
from shardwise.launch.stopping import Interrupted


def main(scratch: Path) -> None:
    rank = int(os.environ["RANK"])
    outbox = Mailbox(scratch, rank)
    report = outbox.send if rank == 0 else ignore

    def leave(cause: Interrupted | JobFailed) -> NoReturn:
        try:
            told = cause if isinstance(cause, Interrupted) else asdict(cause)
            Mailbox(scratch, f"failure-{rank}").send((time.monotonic(), told))
            sys.stdout.flush()
        finally:
            os._exit(1)  # a normal exit could wait for peers that are waiting for this rank

    try:
        with watching_signals(report, leave), warnings_as_notes(report):
            from shardwise.comm import init_distributed

            (job,) = Mailbox(scratch, "job").receive()
            init_distributed()
            outbox.send(job(report))
    except Interrupted as stop:
        leave(stop)
    except Exception as error:
        leave(JobFailed.from_error(error, rank))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
