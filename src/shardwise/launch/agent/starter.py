"""Becomes one rank: starter.py LEASH_FD SCRATCH CORES LOG_FOLDER COMMAND...

It is run as a file, and imports next to nothing, so that it costs no time.
"""

import os
import signal
import sys


def leave_guard(leash: int, scratch: str) -> None:
    """Leaves a process that kills this one's group and cleans up when the agent is gone, even if killed outright."""
    if child := os.fork():
        os.waitpid(child, 0)
        os.close(leash)
        return
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        if os.fork() == 0:  # a grandchild, which the script cannot take for a child of its own
            os.closerange(0, 3)
            os.read(leash, 1)  # returns when nobody has it open for writing
            group = os.getpgrp()
            os.setpgid(0, 0)  # so that it outlives the rank, which may be writing into the folder
            try:
                os.killpg(group, signal.SIGKILL)
            finally:
                if scratch:
                    import shutil

                    shutil.rmtree(scratch, ignore_errors=True)
    finally:
        os._exit(0)


def bind(cores: list[int], local_rank: int, ranks: int) -> None:
    allowed = os.sched_getaffinity(0)
    if len(cores) < ranks or not allowed.issuperset(cores):
        raise ValueError(f"--bind_cores_to_rank needs a core for each of {ranks} ranks, from {sorted(allowed)}")
    each = len(cores) // ranks
    os.sched_setaffinity(0, cores[local_rank * each : (local_rank + 1) * each])
    os.environ.setdefault("OMP_NUM_THREADS", str(each))


def become_rank(leash: str, scratch: str, cores: str, logs: str, *command: str) -> None:
    leave_guard(int(leash), scratch)
    if cores:
        bind([*map(int, cores.split())], int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"]))
    if logs:
        os.makedirs(logs, exist_ok=True)
        log = os.open(f"{logs}/rank{os.environ['RANK']}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        os.dup2(log, 1)
        os.dup2(log, 2)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and a program would inherit that
        signal.signal(number, signal.SIG_DFL)
    os.execvp(command[0], command)


if __name__ == "__main__":
    try:
        become_rank(*sys.argv[1:])
    except (OSError, ValueError) as error:
        print(f"Error: cannot start rank {os.environ['RANK']}: {error}.", file=sys.stderr)
        sys.exit(2)
