"""Rows of tokens from all over a corpus. Of a large one, only the excerpts that they come from are tokenized."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np

from shardwise.data.census import Census
from shardwise.data.corpus import Corpus
from shardwise.data.documents import Chat, Completion, Document, Text, TokenIds, size_of
from shardwise.data.encoding import Encoder
from shardwise.data.marks import ID_MASK, START, TARGET, Marked

Rows = list[list[int]]
Part = str | Chat | Completion | TokenIds

SCORED_TOKENS = 4096  # the most that are held out, and what is scored of a file unless more is asked for
_HELD_OUT = 8  # one token in so many
_CHARS_A_TOKEN = 8  # about twice what text takes, so that an excerpt fills a row


def ids_of(rows: Rows) -> Rows:
    return [[token & int(ID_MASK) for token in row] for row in rows]


def sample_marked(corpus: Corpus, tokenizer: Any, tokens: int, seq_len: int) -> Rows:
    """Evenly spaced rows that do not overlap, with `tokens` marked tokens in all, or fewer if the file has no more.

    Short documents share a row, each with its end token. Where the tokenizer opens a text with a token, so does a row.
    """
    seq_len = min(seq_len, tokens)
    count, encoder = -(-tokens // seq_len), Encoder(tokenizer)
    size = sum(_length(piece) for _, piece in _pieces(corpus))
    whole, rests = Rows(), Rows()
    for _, excerpt in groupby(_excerpts(corpus, size, count, _CHARS_A_TOKEN * seq_len), key=itemgetter(0)):
        documents = (_joined([piece for *_, piece in parts]) for _, parts in groupby(excerpt, key=itemgetter(1)))
        runs = (run for document in documents for run in encoder.encode(document, Census()))
        ids = np.concatenate([np.empty(0, np.uint32), *runs]).tolist()
        for start in range(0, len(ids), seq_len):
            (whole if start + seq_len <= len(ids) else rests).append(ids[start : start + seq_len])
    rows = [whole[index * len(whole) // count] for index in range(count)] if len(whole) >= count else whole + rests
    kept, opening = [], encoder.opening
    for row in rows:
        if len(row := (row if ids_of([row[:1]]) == [opening] else opening + row)[: min(seq_len, tokens)]) > 1:
            kept.append(row)
            tokens -= len(row)
    return kept


def hold_out(rows: Rows) -> tuple[Rows, Rows]:
    """The rows to calibrate on, and an eighth of the text to score."""
    if len(rows) < _HELD_OUT:  # a whole row would be too much to lose
        *others, longest = sorted(rows, key=len)
        cut = len(longest) - max(2, sum(map(len, rows)) // _HELD_OUT)
        return [*others, *filter(None, [longest[:cut]])], [longest[cut:]]
    count = max(1, min(len(rows) // _HELD_OUT, SCORED_TOKENS // len(rows[0])))
    held = {(2 * index + 1) * len(rows) // (2 * count) for index in range(count)}
    return [row for index, row in enumerate(rows) if index not in held], [rows[index] for index in sorted(held)]


def documents_in(rows: Iterable[Sequence[int] | Marked]) -> list[Marked]:
    """The documents of marked rows, each up to its last target, as `eval` scores them.

    The end of a document whose start lies before the row has lost its prompt, and counts only if the row has no other.
    """
    found = []
    for row in rows:
        marked = np.asarray(row, np.uint32)
        parts = [part for part in np.split(marked, np.flatnonzero(marked & START)) if (part[1:] & TARGET).any()]
        for part in [part for part in parts if part[0] & START] or parts:
            found.append(part[: np.flatnonzero(part & TARGET)[-1] + 1])
    return found


def _pieces(corpus: Corpus) -> Iterator[tuple[int, Part]]:
    """With the number of the document that each belongs to."""
    for number, document in enumerate(corpus.documents(Census())):
        for piece in document.fragments if isinstance(document, Text) else [document]:
            yield number, piece


def _length(piece: Part) -> int:
    return len(piece) if isinstance(piece, str) else size_of(piece)


def _excerpts(corpus: Corpus, size: int, count: int, width: int) -> Iterator[tuple[int, int, Part]]:
    """The pieces of `count` excerpts of `width` characters, by excerpt and document. A conversation is never cut."""
    if count * width >= size:
        count, width = 1, size
    excerpt = end = 0
    for number, piece in _pieces(corpus):
        start, end = end, end + _length(piece)
        is_used = False
        while excerpt < count and (first := excerpt * size // count) < end:
            if isinstance(piece, str):
                yield excerpt, number, piece[max(0, first - start) : first + width - start]
            elif not is_used:
                yield excerpt, number, piece
            is_used = True
            if first + width > end:
                break
            excerpt += 1


def _joined(pieces: list[Any]) -> Document:
    return Text(pieces) if isinstance(pieces[0], str) else pieces[0]
