"""A record in a run's folder, whose failures cost only the record."""

import logging
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO

logger = logging.getLogger("shardwise")


class MetricsJournal:
    """A file to append to, which is begun again if somebody removes it."""

    def __init__(self, folder: Path, name: Path) -> None:
        self._path, self._name, self._warned = folder / name, name, False
        self._file: IO[bytes] | None = None
        self._folder = os.open(folder, os.O_RDONLY)  # and not its path, at which another run's folder may come to be
        self._opener = partial(os.open, mode=0o666, dir_fd=self._folder)
        weakref.finalize(self, os.close, self._folder)

    def open(self) -> IO[bytes]:
        if self._file and not self._path.exists():
            logger.warning("Warning: %s was removed. Training goes on, and so does its record, from here.", self._path)
            self.close()
        if self._file is None:
            with suppress(FileExistsError):
                os.mkdir(self._name.parent, dir_fd=self._folder)
            self._file = open(self._name, "ab", buffering=0, opener=self._opener)  # noqa: SIM115
        return self._file

    @contextmanager
    def rewriting(self) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
        """The file to read, and the one that takes its place once it is whole."""
        draft = self._name.with_name(f".{self._name.name}.new")
        with open(self._name, "rb", opener=self._opener) as old, open(draft, "wb", opener=self._opener) as new:
            yield old, new
        os.replace(draft, self._name, src_dir_fd=self._folder, dst_dir_fd=self._folder)
        self.close()

    def close(self) -> None:
        if self._file:
            with suppress(OSError):
                self._file.close()
            self._file = None

    @contextmanager
    def tolerating(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._warned:
                text = "Warning: cannot write %s: %s. Training goes on, with a gap in that record."
                logger.warning(text, self._path, error.strerror)
            self._warned = True
            self.close()
