"""`shardwise launch` from its flags to its exit status."""

import sys
import time
from contextlib import suppress
from typing import NoReturn

from shardwise.cli.text import json_line
from shardwise.errors import ConfigError
from shardwise.launch.agent.orders import Outcome
from shardwise.launch.events import Note
from shardwise.launch.failure import MISTAKE
from shardwise.launch.hosts.flags import Flags
from shardwise.launch.hosts.plan import make_job
from shardwise.launch.hosts.supervisor import Supervisor
from shardwise.launch.signals import watching_signals
from shardwise.launch.stopping import Interrupted, stop_request
from shardwise.launch.terminal import write

_STOPPING = "Stopping the ranks. A second signal kills them at once."


def run(flags: Flags) -> NoReturn:
    def report(note: object) -> None:
        if isinstance(note, Note) and not flags.silent:
            _say(note.text)

    began, supervisor = time.monotonic(), None
    try:
        with watching_signals(report, lambda stop: _say(str(stop))):
            job = make_job(flags)
            supervisor = Supervisor(job, report)
            with stop_request.deferred(_STOPPING):
                outcome = supervisor.run()
        if outcome.status:
            _say(f"Error: {outcome.message}")
    except ConfigError as error:
        _say(f"Error: {error}")
        sys.exit(MISTAKE)
    except Interrupted as stop:
        outcome = Outcome(128 + stop.number, str(stop))
        _say(outcome.message)
    if flags.as_json and supervisor is not None:
        result = {
            "status": outcome.status,
            "error": outcome.message if outcome.status else None,
            "hosts": job.slots,
            "lost_hosts": supervisor.lost,
            "ranks": supervisor.rounds,
            "restarts": max(0, len(supervisor.rounds) - 1),
            "seconds": time.monotonic() - began,
        }
        write(f"\n{json_line(result)}", sys.stdout)  # the script's last line may lack its end
    sys.exit(outcome.status)


def _say(text: str) -> None:
    with suppress(OSError):
        write(text, sys.stderr)
