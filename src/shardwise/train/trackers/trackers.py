"""The trackers by name, and all of a run's as one."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from shardwise.errors import ConfigError
from shardwise.train.trackers.board import BoardTracker
from shardwise.train.trackers.remote import RemoteTracker, wait_for_all
from shardwise.train.trackers.table import CsvTracker

NAMES = ("tensorboard", "csv", "wandb", "mlflow")
_CLIENTS = {"wandb": "wandb", "mlflow": "mlflow-skinny"}  # a module, and the package that has it
logger = logging.getLogger("shardwise")


def check_trackers(names: Sequence[str]) -> tuple[str, ...]:
    """The trackers that `names` asks for, once each. A name may be a list with commas, or "none"."""
    listed = ",".join([names] if isinstance(names, str) else names).lower().split(",")
    asked = tuple(dict.fromkeys(name for name in map(str.strip, listed) if name))
    if asked == ("none",):
        return ()
    for name in asked:
        if name == "none":
            raise ConfigError(
                f"The trackers are {', '.join(asked)}, but 'none' stands alone. Remove it, or the others."
            )
        if name not in NAMES:
            raise ConfigError(f"There is no tracker {name!r}. Choose from {', '.join(NAMES)} and none.")
        # A folder of earlier runs, ./wandb, passes for a package with no origin.
        if name in _CLIENTS and not ((spec := find_spec(name)) and spec.origin):
            raise ConfigError(f"The tracker {name} needs its client. Install it: pip install {_CLIENTS[name]}")
    return asked


class Trackers:
    """Goes on after step `done`, in the run that `run_id` names. A tracker's failure is one warning, never an error.

    The files are cut back to `done`. W&B and MLflow delete nothing, so they show both attempts at a later step.
    """

    def __init__(
        self,
        names: Sequence[str],
        folder: Path,
        run_id: str,
        settings: dict[str, Any],
        done: int,
        place: Mapping[str, str | None] | None = None,
    ) -> None:
        """`place` has W&B's project, group and entity."""
        self._open: dict[str, BoardTracker | CsvTracker | RemoteTracker] = {}
        self._warned: set[str] = set()
        for name in check_trackers(names):
            with self._tolerating(name):
                folder.mkdir(parents=True, exist_ok=True)
                if name in _CLIENTS:
                    self._open[name] = RemoteTracker(name, folder, run_id, settings, done, dict(place or {}))
                else:
                    self._open[name] = (CsvTracker if name == "csv" else BoardTracker)(folder, done)

    def log(self, step: int, values: Mapping[str, float | None]) -> None:
        """`values` has whole tags, such as "train/loss". One that is not a finite number leaves a gap."""
        finite = {tag: float(value) for tag, value in values.items() if value is not None and math.isfinite(value)}
        for name, tracker in self._open.items():
            with self._tolerating(name):
                tracker.log(step, finite)

    def close(self, failed: bool = False) -> None:
        """With `failed`, W&B and MLflow do not show the run as finished."""
        trackers, self._open = self._open, {}
        for name, tracker in trackers.items():
            with self._tolerating(name):
                if isinstance(tracker, RemoteTracker):
                    tracker.finish(failed)
                else:
                    tracker.close()
        wait_for_all([tracker for tracker in trackers.values() if isinstance(tracker, RemoteTracker)])

    @contextmanager
    def _tolerating(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if name not in self._warned:
                logger.warning("Warning: the tracker %s failed: %s. Training goes on.", name, error)
            self._warned.add(name)
