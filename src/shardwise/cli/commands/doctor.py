"""shardwise doctor"""

from typing import Any

import typer

from shardwise.cli.options import Json
from shardwise.cli.text import table


def doctor(as_json: Json = False) -> None:
    """Show the devices, transport and kernels in use, and what to fix.

    Runs the kernels, and a training step on new ranks. It uses no network. The exit status is 1 if a check fails.

    \b
    Example:
      shardwise doctor
    """
    from shardwise.cli.execute import execute
    from shardwise.recipes.doctor import DoctorRequest

    if not execute(DoctorRequest(), None, as_json, _summarize, alone=True)["ok"]:
        raise typer.Exit(1)


def _summarize(result: dict[str, Any]) -> str:
    rows = []
    for check in result["checks"]:
        rows.append((check["status"], check["name"], check["detail"]))
        rows += [("", "", f"Fix: {check['fix']}")] * bool(check["fix"])
    faults = sum(check["status"] != "ok" for check in result["checks"])
    return f"{table(rows)}\n\n{f'{faults} to fix.' if faults else 'Nothing to fix.'}"
