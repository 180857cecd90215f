"""DeepSpeed's reporting keys: its curves under its tags, a line now and then, and the time of each phase."""

import logging
import math
import secrets
import sys
import time
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

from shardwise.comm import Mesh
from shardwise.config import Config
from shardwise.config.sift import effective_values
from shardwise.errors import ConfigError
from shardwise.train.optim.sharded import ShardedOptimizer
from shardwise.train.trackers import Trackers

_TAG = "Train/Samples/"
_KEEP_ALL = sys.maxsize  # the engine cannot tell which run an earlier record in the folder was of


class Monitor:
    """Only rank 0 reports, and the loss is its own, as in DeepSpeed. No file is made before the first update."""

    def __init__(self, settings: Config, mesh: Mesh) -> None:
        self._settings, self._config, self._device = settings.reporting, settings.raw, mesh.device
        own, self._speaks = self._settings, mesh.rank == 0
        self.enabled = own.tensorboard.enabled or own.csv_monitor.enabled or own.wandb.enabled
        self._print_every = own.steps_per_print if 0 < own.steps_per_print < math.inf else 0
        self._is_on = self._speaks and bool(self.enabled or own.wall_clock_breakdown or self._print_every)
        self._trackers: list[Trackers] | None = None
        self._loss: torch.Tensor | None = None
        self._seconds = defaultdict[str, float](float)
        self._last_line: tuple[float, int] | None = None  # its time, and the samples until then

    def timing(self, phase: str) -> AbstractContextManager[None]:
        return self._timed(phase) if self._is_on and self._settings.wall_clock_breakdown else nullcontext()

    def add_loss(self, share: torch.Tensor) -> None:
        if self._is_on:
            share = share.detach().float().reshape(())
            self._loss = share if self._loss is None else self._loss + share

    def end_update(self, optim: ShardedOptimizer, groups: Iterable[dict[str, Any]]) -> None:
        if not self._is_on:
            return
        rates = [group["lr"] for group in groups if group.get("lr") is not None]  # some optimizers find their own
        samples, loss, self._loss = optim.global_samples, self._loss, None
        times = {phase: 1e3 * seconds for phase, seconds in self._seconds.items()}
        self._seconds.clear()
        if self.enabled:
            values = {"lr": rates[0]} if rates else {}
            values |= {f"elapsed_time_ms_{phase}": each for phase, each in times.items()}
            values |= {"loss_scale": optim.scaler.scale} if optim.scaler else {}
            before = [] if loss is None else [(f"{_TAG}train_loss", loss, samples - optim.accumulation.batch_size)]
            self.write_events([*before, *((_TAG + name, value, samples) for name, value in values.items())])
        every = self._print_every or bool(times)
        if every and optim.global_steps % every == 0:
            self._print(optim, rates, loss, times)

    def write_events(self, events: Iterable[tuple[str, Any, int]]) -> None:
        """Each is a tag, a number and a step. Scripts call it too."""
        if self.enabled and self._speaks:
            if self._trackers is None:
                self._trackers = list(self._open())
                self._close = weakref.finalize(self, _close_all, self._trackers)
            for tag, value, step in events:
                for trackers in self._trackers:
                    trackers.log(int(step), {tag: float(value)})

    def close(self) -> None:
        if self._trackers is not None:
            self._close()
            self._trackers = None

    def _open(self) -> Iterator[Trackers]:
        own, name = self._settings, secrets.token_hex(8)
        for kind, block in (("tensorboard", own.tensorboard), ("csv", own.csv_monitor)):
            if block.enabled:
                yield Trackers([kind], Path(block.output_path, block.job_name), name, {}, _KEEP_ALL)
        if own.wandb.enabled:
            place = {"project": own.wandb.project, "group": own.wandb.group, "entity": own.wandb.team}
            try:
                yield Trackers(["wandb"], Path(), name, effective_values(self._config), 0, place)
            except ConfigError as error:
                logging.getLogger("shardwise").warning("Warning: %s. Training goes on without it.", error)

    @contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        began = self._now()
        yield
        self._seconds[phase] += self._now() - began

    def _now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter()

    def _print(self, optim: ShardedOptimizer, rates: list[float], loss: Any, times: dict[str, float]) -> None:
        now, parts = time.perf_counter(), [f"step={optim.global_steps}", f"skipped={optim.skipped_steps}"]
        parts.append(f"lr={[float(f'{rate:.4g}') for rate in rates]}")
        if loss is not None:
            parts.append(f"loss={loss:.4f}")
        if self._last_line is not None:
            then, samples = self._last_line
            parts.append(f"samples/s={(optim.global_samples - samples) / (now - then):.4g}")
        self._last_line = now, optim.global_samples
        print(", ".join([*parts, *(f"{phase}={each:.1f} ms" for phase, each in times.items())]), file=sys.stderr)


def _close_all(all_trackers: list[Trackers]) -> None:
    for trackers in all_trackers:
        trackers.close()
