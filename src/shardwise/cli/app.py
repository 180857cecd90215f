"""The list of commands."""

from typing import Annotated

import typer

from shardwise import __version__
from shardwise.cli.commands.as_deepspeed import as_deepspeed
from shardwise.cli.commands.checkpoint import checkpoint_app
from shardwise.cli.commands.demo import demo
from shardwise.cli.commands.doctor import doctor
from shardwise.cli.commands.evaluate import evaluate
from shardwise.cli.commands.generate import generate
from shardwise.cli.commands.launch import LAUNCH_SETTINGS, launch
from shardwise.cli.commands.plan import plan
from shardwise.cli.commands.quantize import quantize
from shardwise.cli.commands.train import train

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # plain help is quicker to print, and keeps an example on one line
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
app.command("demo")(demo)
app.command("train")(train)
app.command("eval")(evaluate)
app.command("generate")(generate)
app.command("quantize")(quantize)
app.command("plan")(plan)
app.command("launch", context_settings=LAUNCH_SETTINGS)(launch)
app.command("as-deepspeed", context_settings=LAUNCH_SETTINGS)(as_deepspeed)
app.command("doctor")(doctor)
app.add_typer(checkpoint_app, name="checkpoint")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"shardwise {__version__}")
        raise typer.Exit


@app.callback()
def shardwise(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Sharded training for ordinary PyTorch models.

    \b
    Example:
      shardwise train HuggingFaceTB/SmolLM2-135M --data notes.txt --out run --ranks 2 --steps 20
    """
