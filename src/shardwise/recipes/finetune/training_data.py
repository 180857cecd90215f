"""The rows that a run trains and is validated on, for `train`, its preview and `plan` alike."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING

from shardwise.data.census import Census
from shardwise.data.corpus import Corpus
from shardwise.errors import ConfigError
from shardwise.launch.events import Note, Report
from shardwise.recipes.finetune.chat_flags import ChatFlags
from shardwise.recipes.finetune.defaults import usual_seq_len
from shardwise.recipes.tokenizing import Sources, find_corpus, pack_rows, tokenize_corpus

if TYPE_CHECKING:
    from shardwise.data.cache import Tokenized
    from shardwise.data.packing import Packer
    from shardwise.data.tokenfile import TokenFile
    from shardwise.recipes.pretrained import Pretrained

_SHARE = re.compile(r"(\d*\.?\d+)\s*(%?)")


@dataclass(frozen=True)
class DataFlags:
    """What goes with `--data`."""

    columns: str | None = None
    eval_data: Sequence[str] = ()  # sources, or one share
    chat: ChatFlags = field(default_factory=ChatFlags)

    def find(self, sources: Sources, report: Report) -> FoundData:
        share, corpus = self._share(), find_corpus(sources, self.columns, report)
        if share or not self.eval_data:
            return FoundData(corpus, None, share, self.chat)
        held_out = find_corpus(list(self.eval_data), self.columns, report, held_out=True)
        held = {file.path.resolve() for file in held_out.files}
        if both := [file.name for file in corpus.files if file.path.resolve() in held]:
            if not (rest := tuple(file for file in corpus.files if file.name not in both)):
                raise ConfigError(f"--eval-data {both[0]} is all of --data. Give other data, or a share such as 5%.")
            report(Note(f"{both[0]} is in --data too, and is not trained on."))
            corpus = replace(corpus, files=rest)
        return FoundData(corpus, held_out, 0.0, self.chat)

    def _share(self) -> float:
        shares = [match for name in self.eval_data if not os.path.lexists(name) and (match := _SHARE.fullmatch(name))]
        if not shares:
            return 0.0
        share = float(shares[0][1]) / (100 if shares[0][2] else 1)
        if len(self.eval_data) > 1 or not 0 < share < 1:
            raise ConfigError("--eval-data takes sources, or else one share of --data below 1, such as 0.05 or 5%.")
        return share


@dataclass(frozen=True)
class TrainingData:
    model: Pretrained  # with the template, the new tokens and the stop tokens that the data calls for
    tokens: TokenFile
    held_out: TokenFile | None
    census: Census
    tokenized: Tokenized

    def describe(self) -> str:
        kinds = ", ".join(f"{count:,} {kind}{'s' * (count > 1)}" for kind, count in self.census.documents.items())
        tokens, held = self.tokens, self.held_out
        return (
            f"{kinds}: {tokens.tokens:,} tokens to train on, {tokens.targets:,} of them targets, in {tokens.rows:,} "
            f"rows of {tokens.seq_len:,} with {tokens.padding:.1%} padding"
            f"{f'; {held.targets:,} targets to validate on' if held else ''}."
        )


@dataclass(frozen=True)
class FoundData:
    corpus: Corpus
    held_out: Corpus | None
    share: float
    chat: ChatFlags

    @property
    def paths(self) -> list[Path]:
        return [file.path for corpus in (self.corpus, self.held_out) if corpus for file in corpus.files]

    def prepare(
        self,
        model: Pretrained,
        seq_len: int | None,
        device: str,
        scratch: Path,
        report: Report,
        day: date | None = None,
        packer: Packer = "tight",
    ) -> TrainingData:
        from shardwise.data.tokenfile import RowLayout
        from shardwise.models.companions import Tuning
        from shardwise.models.templates import PLAIN_TEMPLATE

        model.seq_len(seq_len, 1)  # refused before the slow part
        tokenizer, own = model.tokenizer(), model.source.companions.tuning
        asked, known = self.chat.resolve(tokenizer), len(tokenizer)
        template, added = asked.chat_template, asked.added_tokens
        asked.apply_to(tokenizer)
        if added:
            report(Note(f"Adding the tokens {' '.join(added)}"))
        corpora = [self.corpus, *filter(None, [self.held_out])]
        tokenized = [tokenize_corpus(corpus, tokenizer, scratch, report, day) for corpus in corpora]
        census = tokenized[0].census
        if census.documents["conversation"] and not tokenizer.chat_template:
            template = PLAIN_TEMPLATE
        stops = tuple(sorted(census.stops.union(own.stop_ids)))
        visible = (*own.visible_tokens, *asked.visible_tokens)
        tuning = Tuning(template or own.chat_template, (*own.added_tokens, *added), stops, visible)
        model = model.tuned(tuning, range(known, len(tokenizer)))
        seq_len = model.seq_len(seq_len, usual_seq_len([each.census for each in tokenized], device))
        tokens, held = pack_rows(self.corpus, tokenized[0], RowLayout(seq_len, self.share, packer=packer), report), None
        if self.held_out or self.share:
            held = pack_rows(corpora[-1], tokenized[-1], RowLayout(seq_len, self.share, bool(self.share)), report)
        for each in filter(None, (tokens, held)):
            model.check_tokens(each)
        return TrainingData(model, tokens, held, census, tokenized[0])
