"""A run's record, step by step, as JSON Lines and in the trackers."""

import json
import math
import os
import resource
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from shardwise.errors import ConfigError
from shardwise.train.trackers import Trackers
from shardwise.train.trackers.journal import MetricsJournal

LINES, PLOT = "metrics.jsonl", "loss.png"


class MetricsLog:
    """Goes on after step `done`. What an earlier command logged beyond its last checkpoint is cut off.

    Once it is open, a failure costs only the record: it is a warning, and the next step tries again.
    """

    def __init__(self, folder: Path, done: int, trackers: Trackers) -> None:
        self._trackers = trackers
        try:
            self.losses = _cut_lines(folder / LINES, done)  # by step
        except OSError as error:
            trackers.close()
            raise ConfigError(f"cannot write {folder / LINES}: {error.strerror}. Mend that, and run again.") from error
        self._lines = MetricsJournal(folder, Path(LINES))
        self._plot = MetricsJournal(folder, Path(PLOT))

    def write(self, step: int, values: dict[str, float | None]) -> None:
        finite = {name: value for name, value in values.items() if value is not None and math.isfinite(value)}
        record: dict[str, Any] = {"step": step, **dict.fromkeys(values), **finite}
        self.losses[step] = finite.get("loss", math.nan)
        with self._lines.tolerating():
            self._lines.open().write(f"{json.dumps(record)}\n".encode())
        self.track(step, finite)

    def track(self, step: int, values: dict[str, float]) -> None:
        tags = {"eval/loss" if name == "eval_loss" else f"train/{name}": value for name, value in values.items()}
        self._trackers.log(step, tags)

    def plot(self, evals: list[list[Any]], best: list[Any] | None) -> None:
        from shardwise.recipes.finetune.output.plot import as_png, draw_losses  # matplotlib is slow to import

        with self._plot.tolerating():
            self._plot.open().truncate(0)
            self._plot.open().write(as_png(draw_losses(self.losses, evals, best)))

    def sync(self) -> None:
        """Call before a save, so that no checkpoint is ahead of the record."""
        with self._lines.tolerating():
            os.fsync(self._lines.open().fileno())

    def close(self, failed: bool = False) -> None:
        self._lines.close()
        self._plot.close()
        self._trackers.close(failed)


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
