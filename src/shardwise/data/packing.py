"""Documents into rows of one length. A document that fits a row is never split."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Literal

import numpy as np

from shardwise.data.marks import SAME_ROW, START, TARGET, Marked, as_start, count_targets

Packer = Literal["tight", "first-fit"]  # a run keeps the one that it began with, and so its batches

_TOKENS_AT_ONCE, _DOCUMENTS_AT_ONCE = 1 << 22, 1 << 15
_OPEN_ROWS = 32
_GOLDEN = (5**0.5 - 1) / 2


def limited(parts: Iterable[Marked], max_targets: int) -> Iterator[Marked]:
    for part in parts:
        places = np.flatnonzero(part & TARGET)
        if len(places) >= max_targets:
            yield part[: places[max_targets - 1] + 1]
            return
        max_targets -= len(places)
        yield part


class Windows:
    """Cuts documents that no row can hold. Windows overlap by one token, so that every target is kept.

    With a `share`, only that much of the data is taken, or if not `held_out` all the rest. A conversation is on one
    side with all its documents, and a long text goes by the window.
    """

    def __init__(self, width: int, share: float = 0.0, held_out: bool = False) -> None:
        self._width, self._share, self._held_out = width, share, held_out
        self._units = -1
        self.cut_chats = 0  # documents with a prompt

    def cut(self, parts: Iterable[Marked]) -> Iterator[Marked]:
        rest, is_text = np.empty(0, np.uint32), True
        for part in parts:
            for run in filter(len, np.split(part, np.flatnonzero(part & START))):
                if run[0] & START:
                    yield from self._if_taken(rest)
                    self._units += not run[0] & SAME_ROW
                    rest, is_text = run, count_targets(run) == len(run) - 1
                    self.cut_chats += len(run) > self._width and not is_text and self._takes()
                else:
                    rest = np.concatenate([rest, run])
                while len(rest) > self._width:
                    yield from self._if_taken(rest[: self._width])
                    rest, self._units = rest[self._width - 1 :], self._units + is_text
        yield from self._if_taken(rest)

    def _takes(self) -> bool:
        # Spread evenly, and with no period that the order of the data could share.
        return (self._units * _GOLDEN % 1 < self._share) == self._held_out

    def _if_taken(self, window: Marked) -> Iterator[Marked]:
        if self._takes() and count_targets(window[1:]):
            yield as_start(window)


def pack(windows: Iterable[Marked], width: int, packer: Packer) -> Iterator[Marked]:
    """Rows of at most `width` tokens."""
    return _first_fit(windows, width) if packer == "first-fit" else _tight(windows, width)


def _tight(windows: Iterable[Marked], width: int) -> Iterator[Marked]:
    """Sorts many documents by length, and fills each row to the token where their lengths allow."""
    waiting: dict[int, deque[Marked]] = {}
    counts, documents, tokens = np.zeros(width + 1, np.int64), 0, 0

    def take(length: int) -> Marked:
        nonlocal documents, tokens
        counts[length], documents, tokens = counts[length] - 1, documents - 1, tokens - length
        return waiting[length].popleft()

    def fill() -> Marked:
        row, gap = list[Marked](), width
        while length := _next_length(counts, gap, is_first=not row):
            row.append(take(length))
            gap -= length
        return np.concatenate(row)

    for window in windows:
        if len(window) == width:
            yield window
            continue
        waiting.setdefault(len(window), deque()).append(window)
        counts[len(window)], documents, tokens = counts[len(window)] + 1, documents + 1, tokens + len(window)
        if documents == _DOCUMENTS_AT_ONCE or tokens > max(_TOKENS_AT_ONCE, 256 * width):
            while documents:
                yield fill()
    while documents:
        yield fill()


def _next_length(counts: np.ndarray, gap: int, is_first: bool) -> int:
    """The longest document that fits; but first one that closes the gap, alone or with one other. 0 if none fits."""
    fitting = np.flatnonzero(counts[: gap + 1])
    if not len(fitting) or is_first or fitting[-1] == gap:
        return int(fitting[-1]) if len(fitting) else 0
    # For each length, the longest other that fits beside it.
    beside = np.searchsorted(fitting, gap - fitting, "right") - 1
    beside -= (beside == np.arange(len(fitting))) & (counts[fitting] == 1)
    filled = fitting + np.where(beside >= 0, fitting[beside], 0)
    return int(fitting[len(filled) - 1 - np.argmax(filled[::-1])])


def _first_fit(windows: Iterable[Marked], width: int) -> Iterator[Marked]:
    rows: list[Marked] = []
    for window in windows:
        index = next((i for i, row in enumerate(rows) if len(row) + len(window) <= width), len(rows))
        rows[index : index + 1] = [np.concatenate([*rows[index : index + 1], window])]
        if len(rows[index]) == width:
            yield rows.pop(index)
        elif len(rows) > _OPEN_ROWS:
            yield rows.pop(max(range(len(rows)), key=lambda i: len(rows[i])))
    yield from rows
