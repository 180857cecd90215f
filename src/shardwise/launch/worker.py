"""One rank that `--ranks` started: python -m shardwise.launch.worker SCRATCH LAUNCHER_PID"""

import os
import shutil
import sys
import threading
import time
from dataclasses import asdict
from pathlib import Path
from typing import NoReturn

import shardwise as sw
from shardwise.launch.events import ignore
from shardwise.launch.failure import JobFailed
from shardwise.launch.mailbox import Mailbox
from shardwise.launch.notes import warnings_as_notes
from shardwise.launch.signals import watching_signals
from shardwise.launch.stopping import Interrupted


def _end_with(launcher: int, scratch: Path) -> None:
    """A launcher that is killed outright cannot stop its ranks or clean up, so they do both."""
    while os.getppid() == launcher:
        time.sleep(0.2)
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(1)


def main(scratch: Path, launcher: int) -> None:
    threading.Thread(target=_end_with, args=(launcher, scratch), daemon=True).start()
    rank = int(os.environ["RANK"])
    outbox = Mailbox(scratch, rank)
    report = outbox.send if rank == 0 else ignore

    def leave(cause: Interrupted | JobFailed) -> NoReturn:
        try:
            if os.getppid() != launcher:  # a peer noticed first, and left
                _end_with(launcher, scratch)
            told = cause if isinstance(cause, Interrupted) else asdict(cause)
            Mailbox(scratch, f"failure-{rank}").send((time.monotonic(), told))
            sys.stdout.flush()
        finally:
            os._exit(1)  # a normal exit could wait for peers that are waiting for this rank

    try:
        with watching_signals(report, leave), warnings_as_notes(report):
            (job,) = Mailbox(scratch, "job").receive()
            sw.init_distributed()
            outbox.send(job(report))
    except Interrupted as stop:
        leave(stop)
    except Exception as error:
        leave(JobFailed.from_error(error, rank))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
