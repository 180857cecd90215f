"""shardwise as-deepspeed"""

import os
import shlex
import sys
from typing import Annotated

import typer

from shardwise.compat.switch import variables
from shardwise.launch.failure import MISTAKE
from shardwise.launch.terminal import write_aside


def as_deepspeed(
    command: Annotated[list[str] | None, typer.Argument(metavar="[COMMAND]...", help="With its own arguments.")] = None,
) -> None:
    """Run a command so that it, and all that it starts, gets shardwise for `deepspeed`.

    With no command, print the lines that do the same for a whole shell.

    \b
    Examples:
      shardwise as-deepspeed accelerate launch --config_file zero3.yaml train.py
      shardwise as-deepspeed deepspeed --num_gpus 2 train.py
      eval "$(shardwise as-deepspeed)"
    """
    if not command:
        print("\n".join(f"export {name}={shlex.quote(value)}" for name, value in variables().items()))
        return
    try:
        os.execvpe(command[0], command, os.environ | variables())
    except OSError as error:
        remedy = f"Put `python` before {command[0]}." if command[0].endswith(".py") else "Check its name."
        write_aside(f"Error: cannot run {command[0]}: {error.strerror}. {remedy}")
        sys.exit(MISTAKE)
