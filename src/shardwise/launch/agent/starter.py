"""Becomes one rank. It is run as a file, with nothing but the standard library, so that it costs no time."""

import json
import os
import shutil
import signal
import sys
from typing import Any


def leave_guard(folder: str) -> None:
    """Leaves a process that kills this one's group when the agent is gone, even if that was killed outright."""
    leash = os.open(os.path.join(folder, "leash"), os.O_RDONLY | os.O_NONBLOCK)
    if child := os.fork():
        os.waitpid(child, 0)
        os.close(leash)
        return
    try:
        if os.fork() == 0:  # a grandchild, which the script cannot take for a child of its own
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                signal.signal(number, signal.SIG_IGN)
            os.closerange(0, 3)
            os.set_blocking(leash, True)
            os.read(leash, 1)  # returns when nobody has it open for writing
            shutil.rmtree(folder, ignore_errors=True)
            os.killpg(0, signal.SIGKILL)
    finally:
        os._exit(0)


def bind(cores: list[int], local_rank: int, ranks: int) -> None:
    allowed = os.sched_getaffinity(0)
    cores = cores or sorted(allowed)
    if len(cores) < ranks or not allowed.issuperset(cores):
        raise ValueError(f"--bind_cores_to_rank needs a core for each of {ranks} ranks, from {sorted(allowed)}")
    each = len(cores) // ranks
    os.sched_setaffinity(0, cores[local_rank * each : (local_rank + 1) * each])
    os.environ.setdefault("OMP_NUM_THREADS", str(each))


def become_rank(orders: dict[str, Any]) -> None:
    local_rank = int(os.environ["LOCAL_RANK"])
    if orders["cores"] is not None:
        bind(orders["cores"], local_rank, orders["ranks"])
    if folder := orders["rank_logs"]:
        os.makedirs(folder, exist_ok=True)
        log = os.open(
            os.path.join(folder, f"rank{os.environ['RANK']}.log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666
        )
        os.dup2(log, 1)
        os.dup2(log, 2)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and a program would inherit that
        signal.signal(number, signal.SIG_DFL)
    command = [f"--local_rank={local_rank}" if word == "\0" else word for word in orders["command"]]
    os.execvp(command[0], command)


if __name__ == "__main__":
    try:
        scratch = os.environ.pop("SHARDWISE_LAUNCH_FOLDER")
        with open(os.path.join(scratch, "orders")) as file:
            given = json.load(file)
        leave_guard(scratch)
        become_rank(given)
    except (OSError, ValueError) as error:
        print(f"Error: cannot start rank {os.environ['RANK']}: {error}.", file=sys.stderr)
        sys.exit(2)
