"""Gradient accumulation: which `step` updates the weights, and how the backward passes before it are reduced."""

from collections.abc import Iterator
from contextlib import contextmanager

from shardwise.config import Config
from shardwise.errors import ConfigError, UsageError
from shardwise.train.zero.state import Zero


class Accumulation:
    def __init__(self, settings: Config, zero: Zero) -> None:
        self._settings, self._zero = settings, zero
        self._samples = settings.micro_batch_size * zero.mesh.data_size  # of one micro-batch on every data rank
        self.steps = settings.accumulation_steps
        self.count = 0  # micro-batches since the last update
        self._forced_boundary: bool | None = None
        self._no_sync = False
        self._prepare()

    @property
    def batch_size(self) -> int:
        return self._samples * self.steps

    def set_batch_size(self, size: int) -> None:
        if size < 1 or size % self._samples:
            raise ConfigError(f"{size} is no multiple of {self._samples}, the micro-batch size times data_size.")
        if self.count:
            raise UsageError("Gradients are being accumulated. Change the batch size right after an update.")
        self.steps = size // self._samples
        self._prepare()

    def at_boundary(self) -> bool:
        if self._forced_boundary is not None:
            return self._forced_boundary
        return not self._settings.managed_accumulation or self.count + 1 >= self.steps

    def force_boundary(self, is_boundary: bool) -> None:
        self._forced_boundary = is_boundary
        self._prepare()

    def add_micro_batch(self) -> None:
        self.count += 1
        self._zero.shown.reconcile()
        self._zero.gradients.commit()
        self._prepare()

    def restart(self) -> None:
        self._zero.gradients.clear()
        self.count = 0
        self._prepare()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        if self._settings.stage > 1:
            raise UsageError("no_sync keeps whole gradients, which stages 2 and 3 do not. Leave it out.")
        outer, self._no_sync = self._no_sync, True
        self._prepare()
        try:
            yield
        finally:
            self._no_sync = outer
            self._prepare()

    def _prepare(self) -> None:
        """Tells the reduction how to treat the next backward pass, which need not come through the engine."""
        settings, gradients = self._settings, self._zero.gradients
        gradients.undivided_share = 1 / self.steps
        accumulating = self._no_sync or not self.at_boundary()
        gradients.deferred = settings.stage < 2 and accumulating and not settings.accumulate_in_fp32
