"""Runs a command's request, and shows its progress and its result or failure."""

import sys
from collections.abc import Callable
from typing import Any

from shardwise.cli.display import Display
from shardwise.cli.text import json_line
from shardwise.errors import CheckpointError
from shardwise.launch.events import Request, ignore
from shardwise.launch.failure import MISTAKE, JobFailed
from shardwise.launch.run import outer_rank, run
from shardwise.launch.signals import before_abrupt_exit
from shardwise.launch.stopping import Interrupted
from shardwise.launch.terminal import write, write_aside


def execute(
    request: Request, ranks: int | None, as_json: bool, summarize: Callable[[dict[str, Any]], str], alone: bool = False
) -> dict[str, Any]:
    """A job that runs `alone` joins no process group. To it a checkpoint is what the user gave, like a data file."""
    rank = None

    def tell(stop: Interrupted) -> None:
        if not rank:
            write_aside(str(stop))

    try:
        rank = None if alone else outer_rank()
        with Display() as display, before_abrupt_exit(display.close):
            result = run(request, ranks, ignore if rank else display, tell, alone)
    except Interrupted as stop:
        tell(stop)
        sys.exit(128 + stop.number)
    except Exception as error:
        failure = JobFailed.from_error(error, rank)
        write_aside(f"Error: {failure.explain()}")
        sys.exit(MISTAKE if alone and isinstance(error, CheckpointError) else failure.status)
    if not rank and (text := json_line(result) if as_json else summarize(result)):
        write(text, sys.stdout)
    return result
