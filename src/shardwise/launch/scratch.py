"""Temporary folders that a killed job does not leave for ever: each is locked while in use, and the next job sweeps."""

import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import lock_descriptor


@contextmanager
def scratch_folder() -> Iterator[Path]:
    # Hosts may share TMPDIR and yet not see each other's locks, so each sweeps only its own folders.
    mark = f".held-on-{socket.gethostname()}"
    _sweep(mark)
    with tempfile.TemporaryDirectory(prefix="shardwise-job-") as name, Path(name, ".new").open("wb") as file:
        with suppress(OSError):  # a folder that cannot be locked gets no mark, and is never swept
            if lock_descriptor(file.fileno(), blocking=False):
                os.rename(file.name, Path(name, mark))
        yield Path(name)


def _sweep(mark: str) -> None:
    for folder in Path(tempfile.gettempdir()).glob("shardwise-*"):
        with suppress(OSError):
            if folder.lstat().st_uid == os.getuid():
                with (folder / mark).open("r+b") as file:
                    abandoned = lock_descriptor(file.fileno(), blocking=False)
                if abandoned:
                    shutil.rmtree(folder, ignore_errors=True)  # which follows no link
