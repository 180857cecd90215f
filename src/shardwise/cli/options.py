"""The arguments and flags that several commands share."""

from typing import Annotated, Any, Literal

import typer

Precision = Literal["fp32", "bf16", "fp16"]
Recompute = Literal["none", "selective", "full"]
RECOMPUTE_HELP = "To save memory, compute a block again in backward: all of it, or all but products and attention."


def option(metavar: str, help: str, min: float | None = None, max: float | None = None) -> Any:
    return typer.Option(metavar=metavar, help=help, min=min, max=max)


def switch(name: str, help: str) -> Any:
    return typer.Option(name, help=help)


Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A hub id, or the folder of a model, an adapter, a checkpoint or a run.")
]
DATA_HELP = "A file, a folder, a glob or a hub data set, with any :SPLIT. Give it again for more."
Data = Annotated[list[str], option("SOURCE", DATA_HELP)]
Columns = Annotated[str | None, option("FIELD=COLUMN,...", "Other names, such as instruction=question,output=answer.")]
ChatTemplate = Annotated[
    str | None, option("FILE", "A Jinja file, a model whose template to take, or chatml. Default: the model's own.")
]
Ranks = Annotated[int | None, option("N", "Processes to start on this machine. Default: 1, or torchrun's.", min=1)]
Json = Annotated[bool, switch("--json", "Print the result as one JSON object on the last line.")]
