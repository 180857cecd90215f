"""From logits to tokens, by transformers' rules. In NumPy, whose small calls cost a tenth of torch's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardwise.errors import ModelError

Scores = NDArray[np.float32]
_COLUMN = 32


@dataclass(frozen=True)
class Sampler:
    samples: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    torch_rows: int = 0  # if set, it uses up the random stream as `torch.multinomial` does for a batch of so many

    @staticmethod
    def of(config: Any, torch_rows: int = 0) -> Sampler:
        """`config` is a `GenerationConfig` that transformers has filled in and checked."""
        names = ("temperature", "top_k", "top_p", "min_p") * bool(config.do_sample) + ("repetition_penalty",)
        given = {name: value for name in names if (value := getattr(config, name)) is not None}
        return Sampler(bool(config.do_sample), **given, torch_rows=torch_rows)

    def choose(
        self, scores: Scores, histories: Sequence[Sequence[int]], barred: Sequence[int] = (), slots: Sequence[int] = ()
    ) -> list[int]:
        """A token for each row of `scores`, which it overwrites. `slots` are the rows' places in the batch."""
        if self.repetition_penalty != 1.0:
            for row, history in zip(scores, histories, strict=True):
                self.penalize(row, history)
        for token in barred:
            scores[:, token : token + 1] = -np.inf
        if not self.samples:
            return scores.argmax(1).tolist()
        if self.torch_rows:
            waits = torch.empty(self.torch_rows, scores.shape[1], dtype=torch.float32, device="cpu").exponential_()
            return [self._race(row, waits[slot].numpy()) for row, slot in zip(scores, slots, strict=True)]
        draws = torch.rand(len(scores), dtype=torch.float64, device="cpu").tolist()
        return [self._draw(row, draw) for row, draw in zip(scores, draws, strict=True)]

    def penalize(self, row: Scores, history: Sequence[int]) -> None:
        seen = np.array(history)
        seen = seen[seen < len(row)]
        scores = row[seen]
        row[seen] = np.where(scores < 0, scores * self.repetition_penalty, scores / self.repetition_penalty)

    def candidates(self, row: Scores) -> tuple[NDArray[np.intp] | None, Scores]:
        """The tokens that may be drawn, or None for all, and their weights, of which the largest is 1."""
        best, tokens = row.max(), None
        if not np.isfinite(best):
            raise ModelError(f"The model's largest logit is {best}. Check its weights, or use a wider dtype.")
        if 0 < self.top_k < len(row):
            tokens = _largest(row, self.top_k)
            row = row[tokens]
        with np.errstate(over="ignore", under="ignore"):
            weights = np.exp((row - best) * np.float32(min(1 / self.temperature, 1e38)))
        if self.top_p < 1.0:
            tokens, weights = _keep(_nucleus(weights, self.top_p), tokens, weights)
        if self.min_p > 0.0:
            tokens, weights = _keep(np.flatnonzero(weights >= self.min_p), tokens, weights)
        return tokens, weights

    def _race(self, row: Scores, waits: Scores) -> int:
        tokens, weights = self.candidates(row)
        return int((weights / waits).argmax() if tokens is None else tokens[(weights / waits[tokens]).argmax()])

    def _draw(self, row: Scores, draw: float) -> int:
        tokens, weights = self.candidates(row)
        sums = weights.cumsum(dtype=np.float64)
        place = int(sums.searchsorted((1.0 - draw) * sums[-1]))  # above 0, so never at a weight of 0
        return place if tokens is None else int(tokens[place])


def _keep(places: NDArray[np.intp], tokens: NDArray[np.intp] | None, weights: Scores) -> tuple[Any, Scores]:
    return places if tokens is None else tokens[places], weights[places]


def _largest(row: Scores, count: int) -> NDArray[np.intp]:
    """The places of the `count` largest scores, and of any that tie with the least of them."""
    # The largest of the maxima of short columns are a floor that few scores pass, and much quicker to find.
    depth = min(_COLUMN, len(row) // count)
    maxima = row[: len(row) // depth * depth].reshape(depth, -1).max(0)
    places = np.flatnonzero(row >= np.partition(maxima, -count)[-count])
    scores = row[places]
    return places[scores >= np.partition(scores, -count)[-count]]


def _nucleus(weights: Scores, share: float) -> NDArray[np.intp]:
    """The places of the fewest weights that hold `share` of the total."""
    total = weights.sum(dtype=np.float64)
    spare = (1.0 - share) * total
    # Weights below an even part of what may be dropped cannot add up to it, so they need no sorting.
    places = np.flatnonzero(weights >= np.float32(min(1.0, spare / len(weights))))
    places = places[weights[places].argsort()]
    sums = weights[places].cumsum(dtype=np.float64)
    return places[min(int(sums.searchsorted(spare - (total - sums[-1]), "right")), len(places) - 1) :]
