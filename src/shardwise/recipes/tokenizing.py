"""A command's data on its way to tokens that the model can take, with what the user is told of it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import closing, suppress
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardwise.config.environment import cache_folder
from shardwise.data.census import Census
from shardwise.data.corpus import Corpus
from shardwise.data.sources import Name
from shardwise.errors import ConfigError, DataError, ModelError
from shardwise.launch.events import Note, Progress, Report, Stage

if TYPE_CHECKING:  # NumPy would slow down `--help`
    from shardwise.data.cache import Begin, Tokenized
    from shardwise.data.tokenfile import RowLayout, TokenFile

Sources = Name | Sequence[Name]


def find_corpus(sources: Sources, columns: str | None, report: Report, held_out: bool = False) -> Corpus:
    report(Progress("Checking the data"))
    return Corpus.find(sources, columns, held_out, lambda text: report(Note(text)))


def tokenize_corpus(
    corpus: Corpus, tokenizer: Any, scratch: Path, report: Report, day: date | None = None
) -> Tokenized:
    from shardwise.data.cache import Tokenized
    from shardwise.data.encoding import Encoder

    root = cache_folder() / "tokens"
    with suppress(OSError):
        root.mkdir(parents=True, exist_ok=True)
    if not os.access(root, os.W_OK):
        report(Note(f"Cannot write to {root}, so the tokens are not kept. Set SHARDWISE_CACHE to a folder for them."))
        root = scratch
    tokenized = Tokenized.of(corpus, Encoder(tokenizer, day), root, _stages(report))
    _tell_of(tokenized.census, tokenizer, report)
    return tokenized


def pack_rows(corpus: Corpus, tokenized: Tokenized, packing: RowLayout, report: Report) -> TokenFile:
    return _checked(corpus, tokenized.packed(packing, _stages(report)), tokenized.census, report)


def rows_to_score(
    corpus: Corpus, tokenizer: Any, seq_len: int, scratch: Path, report: Report, max_targets: int | None
) -> TokenFile:
    """With `max_targets`, no more of the data is read than gives them."""
    from shardwise.data.encoding import Encoder
    from shardwise.data.packing import limited
    from shardwise.data.tokenfile import RowLayout, write_token_file
    from shardwise.data.workers import tokenize

    if max_targets is None:
        return pack_rows(corpus, tokenize_corpus(corpus, tokenizer, scratch, report), RowLayout(seq_len), report)
    census, stage = Census(), Stage("Tokenizing", corpus.size, report)
    with closing(tokenize(corpus, Encoder(tokenizer), census, stage.advance, alone=True)) as parts:
        tokens = write_token_file(limited(parts, max_targets), RowLayout(seq_len), scratch / "tokens")
    _tell_of(census, tokenizer, report)
    return _checked(corpus, tokens, census, report)


def _stages(report: Report) -> Begin:
    return lambda name, total: Stage(name, total, report).advance


def _tell_of(census: Census, tokenizer: Any, report: Report) -> None:
    if census.documents["conversation"] and not tokenizer.chat_template:
        report(Note("The model has no chat template, so conversations get a plain one, which needs no new token."))
    for text in census.notes():
        report(Note(text))


def _checked(corpus: Corpus, tokens: TokenFile, census: Census, report: Report) -> TokenFile:
    if not tokens.targets:
        raise DataError(f"{corpus.name} is too short: it gives no token to predict. Give more data.")
    if tokens.cut_chats:
        length, place = census.longest
        report(
            Note(
                f"Warning: {tokens.cut_chats:,} conversations are longer than {tokens.seq_len:,} tokens and were cut, "
                f"so their later replies do not see the start. --seq-len {length - 1} keeps even the longest whole "
                f"({place})."
            )
        )
    return tokens


def row_length(config: Any, name: str, asked: int | None, default: int) -> int:
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    if not isinstance(limit, int) or limit < 1:
        return asked or default
    if asked and asked > limit:
        raise ConfigError(f"--seq-len {asked} is more than the {limit} positions of {name}. Lower it.")
    return asked or min(default, limit)


def check_ids(config: Any, name: str, largest: int, remedy: str) -> None:
    if largest >= (size := config.get_text_config().vocab_size):
        raise ModelError(f"The tokenizer gives id {largest}, but {name} has only {size} embeddings. {remedy}")
