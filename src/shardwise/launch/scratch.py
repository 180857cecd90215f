"""Temporary folders that a killed job does not leave for ever: each is locked while in use, and the next job sweeps."""

import fcntl
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = "shardwise-"


@contextmanager
def scratch_folder(kind: str) -> Iterator[Path]:
    # Hosts may share TMPDIR and yet not see each other's locks, so each sweeps only its own folders.
    mark = f".held-on-{socket.gethostname()}"
    _sweep(mark)
    with tempfile.TemporaryDirectory(prefix=f"{_PREFIX}{kind}-") as name, Path(name, ".new").open("wb") as file:
        with suppress(OSError):  # a folder that cannot be locked gets no mark, and is never swept
            fcntl.flock(file, fcntl.LOCK_EX)
            os.rename(file.name, Path(name, mark))
        yield Path(name)


def _sweep(mark: str) -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if folder.lstat().st_uid == os.getuid():
                with (folder / mark).open("r+b") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder, ignore_errors=True)  # which follows no link
