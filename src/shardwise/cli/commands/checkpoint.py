"""shardwise checkpoint"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from shardwise.cli.commands.checkpoint_table import summarize_inspection
from shardwise.cli.options import Json, option, switch
from shardwise.cli.text import size
from shardwise.launch.events import Report, Stage

checkpoint_app = typer.Typer(no_args_is_help=True, rich_markup_mode=None)


Dtype = Literal["fp32", "bf16", "fp16", "float32", "bfloat16", "float16"]
CheckpointFormat = Literal["shardwise", "deepspeed"]
Folder = Annotated[
    str,
    typer.Argument(
        metavar="DIR", help="A run's folder or a tag's own, of shardwise or of DeepSpeed, train's --out, or a URL."
    ),
]
Tag = Annotated[str | None, typer.Option("--tag", metavar="TAG", help="Which of the run's. Default: the latest.")]
Out = Annotated[str, option("DIR", "The folder to write.")]
Config = Annotated[
    Path | None,
    option("FILE", "The model's config.json. Default: the one recorded, or the one beside DeepSpeed's files."),
]


@checkpoint_app.callback()
def checkpoint() -> None:
    """Inspect, verify, export or convert a checkpoint, in one process and with no model code.

    \b
    Example:
      shardwise checkpoint inspect run
    """


@checkpoint_app.command()
def inspect(folder: Folder, tag: Tag = None, as_json: Json = False) -> None:
    """Show what a checkpoint holds, without reading its tensors.

    \b
    Example:
      shardwise checkpoint inspect run --tag global_step500
    """
    _execute(as_json, summarize_inspection, "inspect", folder=folder, tag=tag)


@checkpoint_app.command()
def verify(folder: Folder, tag: Tag = None, as_json: Json = False) -> None:
    """Read every file of a checkpoint, and hold it against its checksums.

    \b
    Example:
      shardwise checkpoint verify run
    """
    _execute(as_json, "{path} is sound ({format}, step {step:,}).".format_map, "verify", folder=folder, tag=tag)


@checkpoint_app.command()
def export(
    folder: Folder,
    out: Out,
    dtype: Annotated[Dtype | None, option("fp32|bf16|fp16", "Of the weights. Default: as they are stored.")] = None,
    config: Config = None,
    tag: Tag = None,
    merge: Annotated[
        bool, switch("--merge", "Merge a LoRA adapter into its base. DIR may be any adapter then.")
    ] = False,
    overwrite: Annotated[bool, switch("--overwrite", "Replace a model that is in --out.")] = False,
    as_json: Json = False,
) -> None:
    """Write a checkpoint's weights as a Hugging Face folder, or its adapter as PEFT's.

    \b
    Example:
      shardwise checkpoint export run --out model --dtype bf16
      shardwise checkpoint export adapter --out model --merge
    """
    name = dtype and {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}.get(dtype, dtype)
    options = {"dtype": name, "config": config, "tag": tag, "merge": merge, "overwrite": overwrite}
    _execute(as_json, _summarize_export, "export", folder=folder, out=out, **options)


@checkpoint_app.command()
def convert(
    folder: Folder,
    out: Out,
    to: Annotated[CheckpointFormat | None, typer.Option(help="The format to write. Default: the other one.")] = None,
    config: Config = None,
    tag: Tag = None,
    as_json: Json = False,
) -> None:
    """Convert DeepSpeed's checkpoint to ours, or ours to DeepSpeed's universal format.

    To resume in shardwise, nothing needs converting: an engine loads DeepSpeed's folders as they are.

    \b
    Example:
      shardwise checkpoint convert run --out for-deepspeed
    """
    _execute(as_json, _summarize_conversion, "convert", folder=folder, out=out, to=to, config=config, tag=tag)


def _summarize_export(result: dict[str, Any]) -> str:
    kind = "adapter " if result["adapter"] else ""
    step = "" if result["step"] is None else f" of step {result['step']:,}"
    return f"Wrote {result['tensors']:,} {kind}tensors{step} to {result['out']} ({size(result['bytes'])})."


def _summarize_conversion(result: dict[str, Any]) -> str:
    text = f"Wrote step {result['step']:,} to {result['out']}"
    if result["to"] == "shardwise":
        return f"{text}, in shardwise's format."
    return f'{text}. DeepSpeed loads it with "checkpoint": {{"load_universal": true}} in its config.'


@dataclass(frozen=True)
class _Request:
    """A call of the function that does a command's job, which is named so that `--help` imports no torch."""

    function: str
    arguments: dict[str, Any]

    def prepare(self, ranks: int, scratch: Path, report: Report) -> "_Request":
        return self

    def __call__(self, report: Report) -> dict[str, Any]:
        from shardwise.errors import CheckpointError
        from shardwise.launch.failure import MISTAKE, JobFailed
        from shardwise.recipes import checkpoint as offline

        arguments = dict(self.arguments)
        if self.function != "inspect":
            arguments["stage"] = lambda name, total: Stage(name, total, report).advance
        try:
            return getattr(offline, self.function)(**arguments)
        except CheckpointError as error:  # here the checkpoint is what the user gave, like a data file
            raise JobFailed(str(error), MISTAKE) from error


def _execute(as_json: bool, summarize: Callable[[dict[str, Any]], str], function: str, **arguments: Any) -> None:
    from shardwise.cli.execute import execute

    execute(_Request(function, arguments), None, as_json, summarize, alone=True)
