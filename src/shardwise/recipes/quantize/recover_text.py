"""The rows that `--recover` trains on: half from --data, and half written by the original model itself.

Its own text covers the kinds that --data lacks, and never runs out. A row does not depend on the number of ranks.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.data.corpus import Corpus
from shardwise.data.excerpts import Rows, ids_of, sample_marked
from shardwise.errors import DataError
from shardwise.train import Engine

JUDGED_STEPS = 2  # the first so many batches are not trained on: they tell whether the training has helped
_SHORTEST, _OVERLAP = 128, 16
_WRITTEN_AT_ONCE = 8192  # tokens on a rank


class RecoveryText(NamedTuple):
    """JSON, so that rank 0 can share it."""

    rows: Rows  # of one length
    opening: int | None  # the token after which a document begins
    batch_size: int


def read_text(
    corpus: Corpus, tokenizer: Any, steps: int, tokens: int, seq_len: int, scored: Rows, ranks: int
) -> RecoveryText:
    """For steps of about so many `tokens`. Nothing that the report scores is in it."""
    length = min(seq_len, max(_SHORTEST, tokens // 4), max(2, tokens // 2))
    batch_size = -(-max(2, tokens // length) // ranks) * ranks
    count = -(-(steps + JUDGED_STEPS) * batch_size // 2)
    kept_out = {run for row in ids_of(scored) for run in _runs(row)}
    found = ids_of(sample_marked(corpus, tokenizer, count * length, length))
    ids = [token for row in found if kept_out.isdisjoint(_runs(row)) for token in row]
    rows = [ids[start : start + length] for start in range(0, len(ids) - length + 1, length)]
    if len(rows) <= -(-JUDGED_STEPS * batch_size // 2):
        raise DataError(
            f"{corpus.name} has only {len(ids):,} tokens that the report does not score, too few for --recover. Give "
            "more text, other text as --held-out, or a smaller --recover-tokens."
        )
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0)).tolist()
    opening = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    return RecoveryText([rows[index] for index in order], opening, batch_size)


def _runs(row: list[int]) -> set[tuple[int, ...]]:
    return {tuple(row[start : start + _OVERLAP]) for start in range(len(row) - _OVERLAP + 1)}


class Batches:
    """`own` is collective. Rows are numbered through all batches, and the original writes those of odd numbers."""

    def __init__(self, text: RecoveryText, steps: int, original: Engine) -> None:
        self._text, self._original, self._count = text, original, steps + JUDGED_STEPS
        self._length, self._judged = len(text.rows[0]), -(-JUDGED_STEPS * text.batch_size // 2)
        self._written: dict[int, Tensor] = {}
        self._ready = range(0)

    def own(self, batch: int) -> tuple[Tensor, ...]:
        """This rank's micro-batches."""
        if batch not in self._ready:
            batches = max(1, 2 * _WRITTEN_AT_ONCE // (self._length * len(self._numbers(0))))
            self._ready = range(batch, min(self._count, batch + batches))
            self._written = self._write([n for each in self._ready for n in self._numbers(each) if n % 2])
        rows = (self._written[n] if n % 2 else torch.tensor(self._given(n // 2)) for n in self._numbers(batch))
        engine = self._original
        return torch.stack([row.to(engine.device) for row in rows]).split(engine.train_micro_batch_size_per_gpu())

    def _numbers(self, batch: int) -> range:
        """The ranks take the shares in turn, so that each has as much to write."""
        engine, size = self._original, self._text.batch_size
        share = size // engine.data_size
        first = batch * size + (engine.data_rank + batch) % engine.data_size * share
        return range(first, first + share)

    def _given(self, index: int) -> list[int]:
        rows, judged = self._text.rows, self._judged
        return rows[index if index < judged else judged + (index - judged) % (len(rows) - judged)]

    def _write(self, numbers: list[int]) -> dict[int, Tensor]:
        """A rank with nothing to write still takes part."""
        from transformers import GenerationConfig

        engine, opening, seeds = self._original, self._text.opening, numbers or [0]
        starts = [[self._given(number // 2)[0] if opening is None else opening] for number in seeds]
        draws = torch.stack([torch.rand(self._length, generator=torch.Generator().manual_seed(n)) for n in seeds])
        draws, ids = draws.to(engine.device), torch.tensor(starts, device=engine.device)

        def sample(so_far: Tensor, logits: Tensor) -> Tensor:
            totals = logits.softmax(1, dtype=torch.float32).cumsum(1)
            chosen = torch.searchsorted(totals, draws[:, so_far.shape[1], None] * totals[:, -1:])
            return torch.zeros_like(logits).scatter_(1, chosen.clamp_(max=logits.shape[1] - 1), 1)

        engine.module.generation_config = GenerationConfig()  # no penalties, and no stop at a document's end
        options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": self._length - 1, "do_sample": False}
        return dict(zip(numbers, engine.generate(ids, logits_processor=[sample], **options).clone(), strict=False))
