"""Reads the variables that Slurm's srun gives its tasks, so that a job needs no other launcher."""

import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from shardwise.errors import ConfigError

_MAX_NODES = 1 << 16
_NAME = re.compile(r"(?:[^,\[\]\s]|\[[0-9]{1,9}(?:-[0-9]{1,9})?(?:,[0-9]{1,9}(?:-[0-9]{1,9})?)*\])+")


def slurm_number(name: str) -> int:
    text = os.environ.get(name, "")
    if not text.isdecimal():
        raise ConfigError(
            f"srun started this job, but {name} is {text!r}, not a whole number. Leave it as srun sets it."
        )
    return int(text)


def slurm_tasks() -> int:
    """The tasks that srun started with this one. A batch script, or a command typed into a shell, runs alone."""
    if os.environ.get("SLURM_STEP_NUM_TASKS", "1") == "1" or _is_of_another_step() or _was_typed():
        return 1
    return slurm_number("SLURM_STEP_NUM_TASKS")


def _is_of_another_step() -> bool:
    """A batch job inherits the variables of the step that submitted it. Only the list of its node's tasks is new."""
    counts = re.findall(r"(?:^|,)([0-9]+)", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))  # as in 4(x2),3
    return os.environ.get("SLURM_GTIDS") == "0" and bool(counts) and counts[0] != "1"


def _was_typed() -> bool:
    """Whether the task is the shell of `srun --pty`, which gives each command a process group of its own.

    SLURM_PTY_PORT alone does not tell: the steps that are started from that shell inherit it.
    """
    task = os.environ.get("SLURM_TASK_PID", "")
    if "SLURM_PTY_PORT" not in os.environ or not task.isdecimal():
        return False
    try:
        _, _, group, _, terminal, *_ = Path(f"/proc/{task}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return False
    return int(terminal) != 0 and int(group) != os.getpgrp()


def slurm_nodes() -> list[str]:
    return expand_nodes(os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_JOB_NODELIST", ""))


def slurm_port() -> int:
    """Differs between jobs and steps that share a node, and lies below the ports that the system hands out."""
    return 20000 + (slurm_number("SLURM_JOB_ID") * 31 + slurm_number("SLURM_STEP_ID")) % 9000


def expand_nodes(text: str) -> list[str]:
    """The names in a list such as `gpu[01-03,7],rack[1-2]-n[1-2],login`."""
    patterns = _NAME.findall(text)
    if not patterns or ",".join(patterns) != text:
        raise ConfigError(f"Cannot read Slurm's node list {text!r}. Set MASTER_ADDR to the first node's name.")
    names = list(itertools.islice(itertools.chain.from_iterable(map(_expand, patterns)), _MAX_NODES + 1))
    if len(names) > _MAX_NODES:
        raise ConfigError(f"Slurm's node list {text!r} has over {_MAX_NODES:,} nodes. Check SLURM_STEP_NODELIST.")
    return names


def _expand(pattern: str) -> Iterator[str]:
    head, bracket, rest = pattern.partition("[")
    if not bracket:
        yield pattern
        return
    ranges, _, tail = rest.partition("]")
    for first, _, last in (each.partition("-") for each in ranges.split(",")):
        if int(first) > int(last or first):
            raise ConfigError(
                f"The range {first}-{last} in Slurm's node list runs backwards. Check SLURM_STEP_NODELIST."
            )
        for number in range(int(first), int(last or first) + 1):
            yield from (f"{head}{number:0{len(first)}}{ending}" for ending in _expand(tail))
