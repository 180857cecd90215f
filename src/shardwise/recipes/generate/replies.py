"""A model's replies, collected and timed as it writes them."""

import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import Tensor

from shardwise.recipes.generate.text_stream import TextStream


class Replies:
    """A streamer for `generate`. `show` gets the first reply, piece by piece."""

    def __init__(
        self, tokenizer: Any, before: Sequence[Sequence[int]], stops: Collection[int], show: Callable[[str], None]
    ) -> None:
        self.texts, self.counts, self.stopped = [""] * len(before), [0] * len(before), [False] * len(before)
        self._streams, self._stops, self._show = [TextStream(tokenizer, each) for each in before], stops, show
        self._began, self._times = 0.0, list[float]()

    def put(self, tokens: Tensor) -> None:
        if tokens.dim() == 2:  # the prompts
            self._began = time.perf_counter()
            return
        self._times.append(time.perf_counter())
        for row, token in enumerate(tokens.tolist()):
            if not self.stopped[row]:
                self.counts[row] += 1
                self.stopped[row] = token in self._stops
                self._add(row, "" if self.stopped[row] else self._streams[row].add(token))

    def end(self) -> None:
        for row, stream in enumerate(self._streams):
            self._add(row, stream.rest())

    @property
    def prompt_seconds(self) -> float:
        return self._times[0] - self._began

    @property
    def decode_seconds(self) -> float:
        return self._times[-1] - self._times[0]

    @property
    def decoded(self) -> int:
        """The tokens after each reply's first, which comes with its prompt."""
        return sum(self.counts) - len(self.counts)

    def _add(self, row: int, piece: str) -> None:
        self.texts[row] += piece
        if piece and not row:
            self._show(piece)
