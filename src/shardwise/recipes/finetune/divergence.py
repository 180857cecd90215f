"""Telling that a run has diverged, before its weights take the place of good ones.

A step's loss is that of the weights before its update, so it says nothing of those that are saved. These are tried on
the run's first batch: its loss has a known earlier value, which a hard or faulty batch cannot change.
"""

import math

from shardwise.data.marks import Marked, count_targets
from shardwise.errors import CheckpointError
from shardwise.recipes.finetune.validation import mean_loss
from shardwise.recipes.language_model import LanguageModel
from shardwise.train import Engine

_GUESSING = 0.99  # of a uniform guess's loss, which a model that has collapsed gives up to rounding


class DivergenceError(CheckpointError):
    """The weights are not fit to be saved."""

    raised_on_all_ranks = True


class Trial:
    """All methods are collective, and leave the random state alone."""

    def __init__(self, engine: Engine, model: LanguageModel, rows: Marked) -> None:
        self._engine, self._model, self._rows = engine, model, rows
        self._updates = self._count_updates()
        self.loss = self._best = self._measure()

    def fault(self) -> str | None:
        """What is wrong with the present weights, if anything."""
        if (updates := self._count_updates()) != self._updates:
            self._updates, self.loss = updates, self._measure()
        if not math.isfinite(self.loss):
            return f"its loss on the first batch is {self.loss}"
        if self.loss > max(2 * self._best, _GUESSING * math.log(self._model.rule.width)):
            return (
                f"its loss on the first batch has gone from {self._best:.3g} to {self.loss:.3g}, no better than a guess"
            )
        self._best = min(self._best, self.loss)
        return None

    def _count_updates(self) -> int:
        return self._engine.global_steps - self._engine.skipped_steps

    def _measure(self) -> float:
        return mean_loss(self._engine, self._model, self._rows, count_targets(self._rows))
