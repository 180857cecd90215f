"""The arguments and flags that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer


class Precision(StrEnum):
    fp32 = "fp32"
    bf16 = "bf16"
    fp16 = "fp16"


Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A hub id, or the folder of a model, an adapter, a checkpoint or a run.")
]
Data = Annotated[
    Path, typer.Option(metavar="FILE", help='Plain text, or JSON Lines with "text" or chat "messages" on each line.')
]
Ranks = Annotated[
    int | None, typer.Option(metavar="N", min=1, help="Processes to start on this machine. Default: 1, or torchrun's.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object on the last line.")]
