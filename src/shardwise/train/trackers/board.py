"""TensorBoard's event files."""

import os
import secrets
import time
from pathlib import Path
from typing import Any

from shardwise.train.trackers.journal import MetricsJournal

_SUFFIX = ".shardwise"  # tells our event files from any others in the folder
_RECORD_FRAME = 16  # the bytes around an event: its length, and two checksums


class BoardTracker:
    """Not by a SummaryWriter, whose thread opens its file by name for each event and dies of the first failure."""

    def __init__(self, folder: Path, done: int) -> None:
        name = f"events.out.tfevents.{int(time.time()):010d}.{time.time_ns()}.{secrets.token_hex(4)}{_SUFFIX}"
        self._journal, self._done = MetricsJournal(folder, Path("tensorboard", name)), done
        self._restarted = False  # a running TensorBoard has read what was cut, and must be told
        with self._journal.tolerating():
            for path in folder.glob(f"tensorboard/*{_SUFFIX}"):
                self._restarted |= _cut_events(path, done)

    def log(self, step: int, values: dict[str, float]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog  # slow to import, and only one rank needs them
        from tensorboard.summary.writer.record_writer import RecordWriter

        with self._journal.tolerating():
            file = self._journal.open()
            events: list[dict[str, Any]] = [] if file.tell() else [{"file_version": "brain.Event:2"}]
            if restarts := self._restarted and step > self._done:  # TensorBoard forgets all from this step on
                events.append({"step": self._done + 1, "session_log": {"status": SessionLog.START}})
            scalars = [{"tag": tag, "simple_value": value} for tag, value in values.items()]
            for fields in (*events, {"step": step, "summary": {"value": scalars}}):
                RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())
            self._restarted &= not restarts

    def close(self) -> None:
        self._journal.close()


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
