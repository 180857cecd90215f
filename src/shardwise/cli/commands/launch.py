"""shardwise launch"""

import sys
import time
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from shardwise.cli.options import Json
from shardwise.cli.text import json_line
from shardwise.errors import ConfigError
from shardwise.launch.events import Note
from shardwise.launch.hosts.flags import LaunchFlags
from shardwise.launch.terminal import write, write_aside

LAUNCH_SETTINGS = {"allow_interspersed_args": False}  # what follows SCRIPT is the script's, even --help
_STOPPING = "Stopping the ranks. A second signal kills them at once."


def _option(name: str, *aliases: str, **settings: Any) -> Any:
    """DeepSpeed's flags have underscores, and our other commands' have hyphens. Both spellings work."""
    return typer.Option(*dict.fromkeys((name, name.replace("_", "-"), *aliases)), **settings)


def launch(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python script, or `shardwise` for its commands.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...", help="For the script.")] = None,
    num_gpus: Annotated[
        int, _option("--num_gpus", "--num_accelerators", "--ranks", metavar="N", help="Ranks on each host, GPU or CPU.")
    ] = -1,
    num_nodes: Annotated[int, _option("--num_nodes", metavar="N", help="Use the first N hosts.")] = -1,
    hostfile: Annotated[
        Path | None, _option("--hostfile", "-H", metavar="FILE", help="Lines of `HOST slots=N`.")
    ] = None,
    include: Annotated[str, _option("--include", "-i", metavar="SLOTS", help="Only these, as in a@b:0,2.")] = "",
    exclude: Annotated[str, _option("--exclude", "-e", metavar="SLOTS", help="All but these.")] = "",
    master_addr: Annotated[str, _option("--master_addr", metavar="ADDRESS", help="Of the first host.")] = "",
    master_port: Annotated[
        int | None,
        _option("--master_port", metavar="PORT", min=1, max=65535, help="Default: 29500, or on one host a free one."),
    ] = None,
    as_deepspeed: Annotated[bool, _option("--as-deepspeed", help="`import deepspeed` gives shardwise.")] = False,
    module: Annotated[bool, _option("--module", help="SCRIPT is a module, as for python -m.")] = False,
    no_python: Annotated[bool, _option("--no_python", help="SCRIPT is a program.")] = False,
    no_local_rank: Annotated[bool, _option("--no_local_rank", help="Do not pass it --local_rank=N.")] = False,
    no_ssh: Annotated[bool, _option("--no_ssh", help="Start only this host's ranks. Run it on every host.")] = False,
    node_rank: Annotated[int, _option("--node_rank", metavar="N", help="With --no_ssh: this host, from 0.")] = -1,
    ssh_port: Annotated[int | None, _option("--ssh_port", metavar="PORT", min=1, max=65535)] = None,
    force_multi: Annotated[bool, _option("--force_multi", help="Use ssh even to reach this host.")] = False,
    venv_script: Annotated[
        str | None, _option("--venv_script", metavar="FILE", help="Sourced on the hosts that ssh reaches.")
    ] = None,
    elastic_training: Annotated[
        bool, _option("--elastic_training", help="After a failure, start again on the hosts that remain.")
    ] = False,
    min_elastic_nodes: Annotated[int, _option("--min_elastic_nodes", metavar="N", help="Default: 1.")] = -1,
    max_elastic_nodes: Annotated[int, _option("--max_elastic_nodes", metavar="N", help="Default: all hosts.")] = -1,
    max_restarts: Annotated[int | None, _option("--max_restarts", metavar="N", min=1, help="Default: 10.")] = None,
    bind_cores_to_rank: Annotated[bool, _option("--bind_cores_to_rank", help="Give each rank its own cores.")] = False,
    bind_core_list: Annotated[
        str | None, _option("--bind_core_list", metavar="CORES", help="The cores to share out, as in 0-27,32-59.")
    ] = None,
    rank_logs: Annotated[
        str | None, _option("--enable_each_rank_log", metavar="DIR", help="Write each rank's output to a file.")
    ] = None,
    quiet: Annotated[bool, _option("--quiet", "-q", help="The launcher itself tells only of errors.")] = False,
    as_json: Json = False,
    log_level: Annotated[str, _option("--log_level", hidden=True)] = "info",
    launcher: Annotated[str, _option("--launcher", hidden=True)] = "pdsh",
    launcher_args: Annotated[str, _option("--launcher_args", hidden=True)] = "",
    autotuning: Annotated[str, _option("--autotuning", hidden=True)] = "",
    save_pid: Annotated[bool, _option("--save_pid", hidden=True)] = False,
    no_ssh_check: Annotated[bool, _option("--no_ssh_check", hidden=True)] = False,  # there is no separate check
) -> None:
    """Start a script on the ranks of one host or several, with the flags of DeepSpeed's launcher.

    With no hostfile, and no /job/hostfile, it starts a rank for each GPU of this host, or one on the CPU. The exit
    status is the script's.

    \b
    Examples:
      shardwise launch --num_gpus 2 --as-deepspeed train.py --deepspeed_config ds_config.json
      shardwise launch -H hostfile --elastic_training shardwise train MODEL --data notes.txt --out run
    """
    _run(LaunchFlags(**locals()))


def _run(flags: LaunchFlags) -> NoReturn:
    from shardwise.launch.agent.orders import Outcome
    from shardwise.launch.failure import MISTAKE
    from shardwise.launch.hosts.plan import plan_launch
    from shardwise.launch.hosts.supervisor import Supervisor
    from shardwise.launch.signals import watching_signals
    from shardwise.launch.stopping import Interrupted, stop_request

    def report(note: object) -> None:
        if isinstance(note, Note) and not flags.silent:
            write_aside(note.text)

    began, supervisor = time.monotonic(), None
    try:
        with watching_signals(report, lambda stop: write_aside(str(stop))):
            plan = plan_launch(flags)
            supervisor = Supervisor(plan, report)
            with stop_request.deferred(_STOPPING):
                outcome = supervisor.run()
        if outcome.status:
            write_aside(f"Error: {outcome.message}")
    except ConfigError as error:
        write_aside(f"Error: {error}")
        sys.exit(MISTAKE)
    except Interrupted as stop:
        outcome = Outcome(128 + stop.number, str(stop))
        write_aside(outcome.message)
    if flags.as_json and supervisor is not None:
        result = {
            "status": outcome.status,
            "error": outcome.message if outcome.status else None,
            "hosts": plan.slots,
            "lost_hosts": supervisor.lost,
            "ranks": supervisor.rounds,
            "restarts": max(0, len(supervisor.rounds) - 1),
            "seconds": time.monotonic() - began,
        }
        write(f"\n{json_line(result)}", sys.stdout)  # the script's last line may lack its end
    sys.exit(outcome.status)
