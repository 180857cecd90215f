"""One command at a time in a run's folder."""

import fcntl
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from shardwise.errors import ConfigError

_LOCK = ".lock"
_PATIENCE_SECONDS = 1.0  # the ranks of a killed launcher take a moment to notice


@contextmanager
def holding(out: Path) -> Iterator[None]:
    """The system drops the lock when its process ends, however it ends, so there is never a stale one to remove."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        file = (out / _LOCK).open("ab")
    except OSError as error:
        raise ConfigError(f"cannot write to {out}: {error.strerror}. Choose another --out.") from error
    with file:
        _take(file, out)
        yield


def check_free(out: Path) -> None:
    if (out / _LOCK).exists():
        with holding(out):
            pass


def _take(file: IO[bytes], out: Path) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise ConfigError(
                    f"another `shardwise train` is running in {out}. Wait for it, stop it, or choose another --out."
                ) from None
            time.sleep(0.05)
        except OSError as error:
            text = "%s cannot be locked (%s). Take care to run only one command in it at a time."
            return logging.getLogger("shardwise").warning(text, out, error.strerror)
