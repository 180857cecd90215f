"""A run's record, step by step, as JSON Lines and for TensorBoard."""

import json
import logging
import math
import os
import resource
import secrets
import sys
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

import torch

from shardwise.errors import ConfigError

LINES = "metrics.jsonl"
_BOARD_SUFFIX = ".shardwise"  # tells our event files from any others in the folder
_RECORD_FRAME = 16  # the bytes around an event: its length, and two checksums
logger = logging.getLogger("shardwise")


class MetricsLog:
    """Goes on after step `done`. What an earlier command logged beyond its last checkpoint is cut off.

    Once it is open, a failure costs only the record: it is a warning, and the next step tries again.
    """

    def __init__(self, folder: Path, done: int = 0) -> None:
        try:
            self.losses = _cut_lines(folder / LINES, done)  # by step
        except OSError as error:
            raise ConfigError(f"cannot write {folder / LINES}: {error.strerror}. Mend that, and run again.") from error
        name = f"events.out.tfevents.{int(time.time()):010d}.{time.time_ns()}.{secrets.token_hex(4)}{_BOARD_SUFFIX}"
        self._lines, self._board = _Journal(folder, Path(LINES)), _Journal(folder, Path("tensorboard", name))
        self._restarted = False  # a running TensorBoard has read what was cut, and must be told
        with self._board.tolerating():
            for path in folder.glob(f"tensorboard/*{_BOARD_SUFFIX}"):
                self._restarted |= _cut_events(path, done)

    def write(self, step: int, values: dict[str, float | None]) -> None:
        finite = {name: value for name, value in values.items() if value is not None and math.isfinite(value)}
        record: dict[str, Any] = {"step": step, **dict.fromkeys(values), **finite}
        self.losses[step] = finite.get("loss", math.nan)
        with self._lines.tolerating():
            self._lines.open().write(f"{json.dumps(record)}\n".encode())
        with self._board.tolerating():
            self._write_event(step, finite)

    def sync(self) -> None:
        """Call before a save, so that no checkpoint is ahead of the record."""
        with self._lines.tolerating():
            os.fsync(self._lines.open().fileno())

    def close(self) -> None:
        self._lines.close()
        self._board.close()

    def _write_event(self, step: int, values: dict[str, float]) -> None:
        """Not by a SummaryWriter, whose thread opens its file by name for each event and dies of the first failure."""
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog  # slow to import, and only one rank needs them
        from tensorboard.summary.writer.record_writer import RecordWriter

        file = self._board.open()
        events: list[dict[str, Any]] = [] if file.tell() else [{"file_version": "brain.Event:2"}]
        if self._restarted:
            events.append({"step": step, "session_log": {"status": SessionLog.START}})
        scalars = [{"tag": f"train/{name}", "simple_value": value} for name, value in values.items()]
        for fields in (*events, {"step": step, "summary": {"value": scalars}}):
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._restarted = False


class _Journal:
    """A file to append to, which is begun again if somebody removes it."""

    def __init__(self, folder: Path, name: Path) -> None:
        self._path, self._name, self._warned = folder / name, name, False
        self._file: IO[bytes] | None = None
        self._folder = os.open(folder, os.O_RDONLY)  # and not its path, at which another run's folder may come to be
        weakref.finalize(self, os.close, self._folder)

    def open(self) -> IO[bytes]:
        if self._file and not self._path.exists():
            logger.warning("Warning: %s was removed. Training goes on, and so does its record, from here.", self._path)
            self.close()
        if self._file is None:
            with suppress(FileExistsError):
                os.mkdir(self._name.parent, dir_fd=self._folder)
            opener = partial(os.open, mode=0o666, dir_fd=self._folder)
            self._file = open(self._name, "ab", buffering=0, opener=opener)  # noqa: SIM115
        return self._file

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


def is_our_record(path: Path) -> bool:
    """Whether `MetricsLog` began this file."""
    try:
        with path.open("rb") as file:
            line = file.readline(4096)
    except OSError:
        return False
    return not line or (line.startswith(b'{"step": ') and b'"skipped_steps": ' in line)


def _cut_lines(path: Path, done: int) -> dict[int, float]:
    """Keeps the whole lines up to step `done`, and returns their losses."""
    losses: dict[int, float] = {}
    with path.open("a+b") as file:
        file.seek(end := 0)
        for line in file:
            with suppress(ValueError, TypeError, KeyError):
                record = json.loads(line)
                if record["step"] > done or not line.endswith(b"\n"):
                    break
                losses[record["step"]] = math.nan if record["loss"] is None else float(record["loss"])
                end = file.tell()
        file.truncate(end)
    return losses


def _cut_events(path: Path, done: int) -> bool:
    """Keeps the whole events up to step `done`."""
    from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
    from tensorboard.compat.proto.event_pb2 import Event

    size, end, last_step = path.stat().st_size, 0, 0
    for record in RawEventFileLoader(str(path)).Load():  # it stops at one that is torn or damaged
        if (step := Event.FromString(record).step) > done:
            break
        end, last_step = end + len(record) + _RECORD_FRAME, step
    if not last_step:
        path.unlink()
    elif end < size:
        os.truncate(path, end)
    return end < size


def peak_memory(device: torch.device) -> int:
    """The most bytes that this rank has held: allocated on a GPU, resident on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux":
        # getrusage would count the launcher's peak as well: it survives exec.
        status = Path("/proc/self/status").read_bytes()
        if b"VmHWM:" in status:
            return int(status.partition(b"VmHWM:")[2].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
