"""One rank that `--ranks` started: python -m shardwise.cli.worker SCRATCH LAUNCHER_PID"""

import os
import shutil
import sys
import threading
import time
from dataclasses import asdict
from pathlib import Path

import shardwise as sw
from shardwise.cli.failure import JobFailed
from shardwise.cli.mailbox import Mailbox
from shardwise.cli.notes import warnings_as_notes
from shardwise.recipes.events import ignore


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
    try:
        with warnings_as_notes(report):
            (job,) = Mailbox(scratch, "job").receive()
            sw.init_distributed()
            outbox.send(job(report))
    except Exception as error:
        try:
            if os.getppid() != launcher:  # a peer noticed first, and left
                _end_with(launcher, scratch)
            Mailbox(scratch, f"failure-{rank}").send((time.monotonic(), asdict(JobFailed.from_error(error, rank))))
            sys.stdout.flush()
        finally:
            os._exit(1)  # a normal exit could wait for peers that are waiting for this rank


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
