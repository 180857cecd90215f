"""The flags of `shardwise quantize`, and what can be said against them before any file is read."""

import math
from dataclasses import dataclass
from pathlib import Path

from shardwise.errors import ConfigError
from shardwise.launch.events import Note, Report
from shardwise.recipes.tokenizing import Sources

TOKENS, SEQ_LEN, RECOVER_TOKENS = 8192, 512, 512


@dataclass(frozen=True)
class QuantizeFlags:
    model: str
    bits: float
    out: Path
    data: Sources | None = None
    method: str = "curvature"
    format: str = "shardwise"
    embedding_bits: int | None = None  # of the matrices outside the blocks
    tokenizer: str | None = None
    tokens: int | None = None
    seq_len: int | None = None
    held_out: Sources | None = None
    overwrite: bool = False
    columns: str | None = None
    recover: int = 0  # steps
    recover_tokens: int | None = None

    @property
    def calibrates(self) -> bool:
        return self.method != "rtn"

    @property
    def has_text(self) -> bool:
        return bool(self.data or self.held_out)

    def check(self, report: Report, ranks: int) -> None:
        if not 0 < self.bits < math.inf:
            raise ConfigError(f"--bits is {self.bits:g}. Give a number from 2.5 to 8.5.")
        if self.calibrates and not self.data:
            raise ConfigError(
                "Choosing the widths takes some text like that which the model will see. Give --data FILE, or round "
                "plainly with --method rtn."
            )
        if not self.calibrates and self.data and self.held_out:
            raise ConfigError("--method rtn learns nothing from text, and scores one file. Drop --data or --held-out.")
        if self.recover and not self.calibrates:
            raise ConfigError("--method rtn learns nothing from text, and --recover trains on it. Drop one of them.")
        if self.recover_tokens and not self.recover:
            raise ConfigError("--recover-tokens is the size of a step of --recover. Add --recover STEPS, or drop it.")
        if self.format == "compressed-tensors" and self.embedding_bits is not None:
            raise ConfigError("With --format compressed-tensors the embeddings stay in floats. Drop --embedding-bits.")
        if not self.has_text and ranks > 1:
            report(Note("--ranks changes nothing, as there is no --data: one rank rounds the weights as it writes."))
        if not self.has_text and (self.tokens or self.seq_len):
            report(Note("--tokens and --seq-len change nothing, as there is no --data."))
