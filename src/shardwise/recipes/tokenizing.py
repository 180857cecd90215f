"""A command's data file on its way to tokens that the model can take, with what the user is told of it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardwise.data.documents import check_data
from shardwise.errors import ConfigError, ModelError
from shardwise.launch.events import Note, Progress, Report, Stage

if TYPE_CHECKING:
    from shardwise.data.packing import TokenFile


@dataclass(frozen=True)
class DataFile:
    path: Path
    size: int  # as `check_data` counts it

    @classmethod
    def checked(cls, path: Path, report: Report) -> DataFile:
        report(Progress("Checking the data"))
        return cls(path, check_data(path))

    def tokenize(
        self, tokenizer: Any, seq_len: int, scratch: Path, report: Report, max_targets: int | None = None
    ) -> TokenFile:
        from shardwise.data.packing import write_token_file  # NumPy would slow down `--help`

        stage = Stage("Tokenizing", self.size, report)
        tokens = write_token_file(self.path, tokenizer, seq_len, scratch / "tokens", stage.advance, max_targets)
        if tokens.cut_chats:
            report(
                Note(
                    f"{tokens.cut_chats:,} conversations are longer than {seq_len:,} tokens and were cut, so their "
                    "later replies do not see the start. A larger --seq-len keeps them whole."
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
