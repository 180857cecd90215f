"""One command at a time in a run's folder."""

import errno
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from filelock import lock_descriptor

from shardwise.config.environment import host_timeout_seconds, is_elastic
from shardwise.errors import CheckpointError, ConfigError

LOCK = ".lock"
_PATIENCE_SECONDS = 1.0  # the ranks of a killed launcher take a moment to notice
_LEASE_SECONDS = 120.0  # a file server keeps the locks of a silent client: NFS does for 90 s
logger = logging.getLogger("shardwise")


class Hold:
    """A lock belongs to a file and not to its name, so it keeps nobody out once the folder is removed or moved."""

    def __init__(self, out: Path, file: IO[bytes]) -> None:
        self._out, self._path, self._identity = out, out.absolute() / LOCK, os.fstat(file.fileno())
        self.check_claim: Callable[[], None] = lambda: None  # on checkpoints that lie elsewhere

    def is_lost(self) -> bool:
        try:
            return not os.path.samestat(self._identity, self._path.stat())
        except OSError as error:
            return error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)

    def check(self) -> None:
        """Call before each write."""
        if self.is_lost():
            raise CheckpointError(
                f"This run no longer holds {self._out}: the folder, or its {LOCK}, was removed or replaced, and "
                "another run may be there now. So it stops, and saves nothing. Run it again with an --out of its own."
            )

    def check_all(self) -> None:
        """Before a checkpoint is written, and off the step's path: it may ask a server."""
        self.check()
        self.check_claim()


@contextmanager
def holding(out: Path) -> Iterator[Hold]:
    """The system drops the lock when its process ends, however it ends, so there is never a stale one to remove."""
    with ExitStack() as stack:
        file = stack.enter_context(_open(out))
        if not _take(file, out):  # with a file of its own, this run at least makes an earlier one stop
            logger.warning("%s cannot be locked. If another command is running in it, that one will stop.", out)
            with suppress(OSError):
                (out / LOCK).unlink()
            file = stack.enter_context(_open(out))
        with suppress(OSError):
            file.truncate(0)
            file.write(_elastic_job())
        yield Hold(out, file)


def check_free(out: Path) -> None:
    """Changes nothing."""
    if (out / LOCK).exists():
        with _open(out) as file:
            _take(file, out)


def _open(out: Path) -> IO[bytes]:
    try:
        out.mkdir(parents=True, exist_ok=True)
        return (out / LOCK).open("a+b", buffering=0)
    except OSError as error:
        raise ConfigError(f"cannot write to {out}: {error.strerror}. Choose another --out.") from error


def _elastic_job() -> bytes:
    """What all attempts of an elastic job have in common. Empty in any other job."""
    return os.fsencode(os.environ.get("TORCHELASTIC_RUN_ID", "")) if is_elastic() else b""


def _take(file: IO[bytes], out: Path) -> bool:
    """False if the file system has no locks. The file names the job that holds it, so only its descriptor is locked."""
    try:
        if _lock_within(file, _PATIENCE_SECONDS):
            return True
        if (job := _elastic_job()) and os.pread(file.fileno(), len(job) + 1, 0) == job:
            # On a host that was cut off, it may still be writing. So it is waited for, not pushed aside.
            logger.warning("Waiting for this job's last attempt to let go of %s.", out)
            if _lock_within(file, 2 * host_timeout_seconds() + _LEASE_SECONDS):
                return True
    except OSError:
        return False
    raise ConfigError(f"another `shardwise train` is running in {out}. Wait for it, stop it, or choose another --out.")


def _lock_within(file: IO[bytes], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (locked := lock_descriptor(file.fileno(), blocking=False)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return locked
