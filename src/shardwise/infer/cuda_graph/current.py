"""A graph holds addresses, so it is dropped as soon as the model changes."""

from __future__ import annotations

from typing import Any

from shardwise.infer.cpu_decoder import CurrentDecoder
from shardwise.infer.cuda_graph.decoder import GraphedDecoder


class CurrentGraphs(CurrentDecoder):
    _built: Any

    def get(self) -> GraphedDecoder | str:  # type: ignore[override]
        """Needs no other rank, since every rank of a group declines."""
        with self._lock:
            if self._built is None or self._built[0] != list(self._state()):
                self._built = None  # frees the old graphs and caches first
                decoder = GraphedDecoder.build(self._model, self._policy, self._group)
                self._built = list(self._state()), decoder
            state, decoder = self._built
            if isinstance(decoder, GraphedDecoder) and decoder.fault is not None:
                self._built = state, decoder.fault
            return self._built[1]
