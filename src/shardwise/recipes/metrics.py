"""A run's record, step by step, as JSON Lines and for TensorBoard."""

import json
import math
import os
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from shardwise.errors import ShardwiseError

_BOARD_SUFFIX = ".shardwise"  # tells our event files from any others in the folder


class MetricsLog:
    """Goes on after step `done`. What an earlier command logged beyond its last checkpoint is cut off."""

    def __init__(self, folder: Path, done: int = 0) -> None:
        self._folder, self._board, self._done = folder, None, done
        with self._writing():
            self.losses = _cut_lines(folder / "metrics.jsonl", done)  # by step
            cuts = [_cut_events(path, done) for path in folder.glob(f"tensorboard/*{_BOARD_SUFFIX}")]
            self._lines = (folder / "metrics.jsonl").open("a", encoding="utf-8", buffering=1)
        self._was_cut = any(cuts)

    def write(self, step: int, values: dict[str, float | None]) -> None:
        finite = {name: value for name, value in values.items() if value is not None and math.isfinite(value)}
        record: dict[str, Any] = {"step": step, **dict.fromkeys(values), **finite}
        self.losses[step] = finite.get("loss", math.nan)
        with self._writing():
            self._lines.write(json.dumps(record) + "\n")
            board = self._board = self._board or self._open_board()
            for name, value in finite.items():
                board.add_scalar(f"train/{name}", value, step)

    def sync(self) -> None:
        """Call before a save, so that no checkpoint is ahead of the record."""
        with self._writing():
            os.fsync(self._lines.fileno())
            if self._board:
                self._board.flush()

    def close(self) -> None:
        with suppress(OSError):  # it has been raised already, or the steps are not in a checkpoint
            self._lines.close()
            if self._board:
                self._board.close()

    def _open_board(self) -> Any:
        from torch.utils.tensorboard import SummaryWriter  # slow to import, and only one rank needs it

        purge = self._done + 1 if self._was_cut else None  # a running TensorBoard has read what was cut
        folder = str(self._folder / "tensorboard")
        return SummaryWriter(folder, purge_step=purge, flush_secs=10, filename_suffix=_BOARD_SUFFIX)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ShardwiseError(
                f"cannot write the metrics in {self._folder}: {error.strerror}. Mend that, and run again."
            ) from error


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
    """Keeps the whole events up to step `done`. Each is its length, a checksum, its content and another checksum."""
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    from tensorboard.compat.proto.event_pb2 import Event

    size, end, last_step = path.stat().st_size, 0, 0
    with path.open("rb") as file, suppress(DecodeError):
        while 0 < (length := int.from_bytes(file.read(12)[:8], "little")) <= size - end - 16:
            step = Event.FromString(file.read(length + 4)[:length]).step
            if step > done:
                break
            end, last_step = file.tell(), step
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
