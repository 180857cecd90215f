"""Reads the variables that Slurm's srun gives its tasks, so that a job needs no other launcher."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator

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
    """The tasks that srun started with this one. A batch script, or a shell from `srun --pty`, runs alone."""
    alone = "SLURM_STEP_NUM_TASKS" not in os.environ or "SLURM_PTY_PORT" in os.environ
    return 1 if alone else slurm_number("SLURM_STEP_NUM_TASKS")


def slurm_nodes() -> list[str]:
    return expand_nodes(os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_JOB_NODELIST", ""))


def slurm_port() -> int:
    """Differs between jobs and steps that share a node, and lies below the ports that the system hands out."""
    return 20000 + (slurm_number("SLURM_JOB_ID") * 31 + slurm_number("SLURM_STEP_ID")) % 9000


def adopt_slurm_variables() -> None:
    """Sets what torchrun would, unless a launcher has. An address and a port that are set already stay."""
    if {"RANK", "WORLD_SIZE"} <= os.environ.keys() or slurm_tasks() == 1:
        return
    numbers = {"RANK": "SLURM_PROCID", "LOCAL_RANK": "SLURM_LOCALID", "GROUP_RANK": "SLURM_NODEID"}
    variables = {ours: str(slurm_number(theirs)) for ours, theirs in numbers.items()}
    variables["MASTER_ADDR"] = os.environ.get("MASTER_ADDR") or slurm_nodes()[0]
    variables["MASTER_PORT"] = os.environ.get("MASTER_PORT") or str(slurm_port())
    os.environ.update(variables, WORLD_SIZE=str(slurm_tasks()))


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
