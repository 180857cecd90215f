"""A command's data file on its way to tokens, with the progress and the notes that the user sees."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardwise.data.documents import check_data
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
