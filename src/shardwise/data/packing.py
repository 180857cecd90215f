"""Marked tokens into a file of rows of one length."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from shardwise.data.documents import read_documents
from shardwise.data.encoding import ID_MASK, START, TARGET, Encoder, Marked, as_start
from shardwise.errors import DataError

_OPEN_ROWS = 32


@dataclass(frozen=True)
class TokenFile:
    """Rows of `seq_len + 1` marked tokens: each but the last is an input, and each but the first may be a target."""

    path: Path
    seq_len: int
    rows: int
    targets: int
    largest_id: int
    digest: str
    cut_chats: int  # conversations that no row could hold

    def open(self) -> Marked:
        return np.memmap(self.path, np.uint32, "r", shape=(self.rows, self.seq_len + 1))


def write_token_file(
    data: Path, tokenizer: Any, seq_len: int, path: Path, advance: Callable[[int], None], max_targets: int | None = None
) -> TokenFile:
    """Tokenize and pack `data`. `advance` is told of the progress, in the units of `check_data`."""
    runs = Encoder(tokenizer).encode(read_documents(data), advance)
    windows = _Windows(seq_len + 1)
    rows = targets = largest_id = 0
    digest = xxhash.xxh3_128()
    try:
        with path.open("wb") as file:
            for row in _pack(windows.cut(_limit(runs, max_targets)), seq_len + 1):
                file.write(content := row.tobytes())
                digest.update(content)
                rows, targets = rows + 1, targets + count_targets(row)
                largest_id = max(largest_id, int((row & ID_MASK).max()))
    except OSError as error:
        raise DataError(
            f"cannot write the tokens to {path}: {error.strerror}. Set TMPDIR to a roomier disk."
        ) from error
    if not targets:
        raise DataError(f"{data} is too short: it gives no token to predict. Give a file with more text.")
    return TokenFile(path, seq_len, rows, targets, largest_id, digest.hexdigest(), windows.cut_chats)


def count_targets(marked: Marked) -> int:
    return int(np.count_nonzero(marked & TARGET))


def _limit(runs: Iterable[Marked], max_targets: int | None) -> Iterator[Marked]:
    for run in runs:
        if max_targets is not None:
            places = np.flatnonzero(run & TARGET)
            if len(places) >= max_targets:
                yield run[: places[max_targets - 1] + 1]
                return
            max_targets -= len(places)
        yield run


class _Windows:
    """Cuts documents that no row can hold. Windows overlap by one token, so that every target is kept."""

    def __init__(self, width: int) -> None:
        self._width = width
        self.cut_chats = 0

    def cut(self, runs: Iterable[Marked]) -> Iterator[Marked]:
        rest = np.empty(0, np.uint32)
        for run in runs:
            if len(run) and run[0] & START:
                yield rest
                rest = run
                self.cut_chats += len(run) > self._width and count_targets(run) < len(run) - 1
            else:
                rest = np.concatenate([rest, run])
            while len(rest) > self._width:
                yield as_start(rest[: self._width])
                rest = rest[self._width - 1 :]
            rest = as_start(rest)
        yield rest


def _pack(windows: Iterable[Marked], width: int) -> Iterator[Marked]:
    """First fit among a few open rows: a document that fits a row is never split, and little padding is left."""
    rows: list[Marked] = []
    for window in filter(count_targets, windows):
        index = next((i for i, row in enumerate(rows) if len(row) + len(window) <= width), len(rows))
        rows[index : index + 1] = [np.concatenate([*rows[index : index + 1], window])]
        if len(rows[index]) == width:
            yield rows.pop(index)
        elif len(rows) > _OPEN_ROWS:
            yield _pad(rows.pop(max(range(len(rows)), key=lambda i: len(rows[i]))), width)
    yield from (_pad(row, width) for row in rows)


def _pad(row: Marked, width: int) -> Marked:
    # Zeros are no targets, and a causal model's earlier tokens cannot see them.
    return np.pad(row, (0, width - len(row)))
