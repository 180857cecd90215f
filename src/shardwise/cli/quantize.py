"""shardwise quantize"""

import math
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from shardwise.cli.options import Json
from shardwise.errors import CheckpointError, ConfigError
from shardwise.recipes.events import Note, Report


class Method(StrEnum):
    rtn = "rtn"


class FileFormat(StrEnum):
    shardwise = "shardwise"
    gguf = "gguf"


def quantize(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A Hugging Face hub id or folder, or a training checkpoint.")
    ],
    bits: Annotated[
        float, typer.Option(metavar="B", help="Bits a weight in the blocks, scales included: 4.5 gives 4-bit codes.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write. For GGUF it may be a file, NAME.gguf.")],
    method: Annotated[Method, typer.Option(help="rtn rounds each weight to nearest, at one width.")],
    file_format: Annotated[
        FileFormat, typer.Option("--format", help="A folder for init_inference, or a file for llama.cpp.")
    ] = FileFormat.shardwise,
    embedding_bits: Annotated[
        int, typer.Option(metavar="N", min=2, max=8, help="Bits of a code in the embedding and the output layer.")
    ] = 8,
    tokenizer: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Take the tokenizer from here: a checkpoint holds none.")
    ] = None,
    data: Annotated[Path | None, typer.Option(metavar="FILE", hidden=True)] = None,
    as_json: Json = False,
) -> None:
    """Compress a model's weights to a budget of bits.

    \b
    Example:
      shardwise quantize HuggingFaceTB/SmolLM2-135M --bits 4.5 --method rtn --out smol-4bit
    """
    from shardwise.cli.execute import execute

    job = model, bits, out.expanduser(), file_format is FileFormat.gguf, embedding_bits, tokenizer
    execute(_Request(job, bits, data), None, as_json, _summarize, alone=True)


@dataclass(frozen=True)
class _Request:
    """Imports torch only once the quick checks pass."""

    job: tuple[Any, ...]
    bits: float
    data: Path | None

    def prepare(self, ranks: int, scratch: Path, report: Report) -> "_Request":
        if not 0 < self.bits < math.inf:
            raise ConfigError(f"--bits is {self.bits:g}. Give a number from 2.5 to 8.5.")
        if self.data is not None:
            report(Note("--method rtn needs no text, so --data changes nothing."))
        return self

    def __call__(self, report: Report) -> dict[str, Any]:
        from shardwise.cli.failure import MISTAKE, JobFailed
        from shardwise.recipes.quantize import Quantize

        try:
            return Quantize(*self.job)(report)
        except CheckpointError as error:  # here the checkpoint is what the user gave, like a data file
            raise JobFailed(str(error), MISTAKE) from error


def _summarize(result: dict[str, Any]) -> str:
    return f"Wrote {result['path']}: {result['bytes'] / 1e6:,.1f} MB, {result['bits_per_weight']:.4g} bits a weight."
