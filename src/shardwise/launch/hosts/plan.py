"""From the flags and their files to a checked plan: which hosts run what."""

import os
import re
import shutil
import sys
import uuid
from dataclasses import dataclass, replace
from pathlib import Path

from shardwise.config.environment import host_timeout_seconds, seconds_from
from shardwise.config.launchers import USUAL_PORT, mpi_processes, started_by_mpi
from shardwise.config.slurm import slurm_nodes, slurm_number, slurm_port, slurm_tasks
from shardwise.errors import ConfigError
from shardwise.launch.agent.orders import LOCAL_RANK, Orders
from shardwise.launch.hosts.flags import LaunchFlags
from shardwise.launch.hosts.hostfile import MAX_SLOTS, Slots, check_host, check_slot_count, choose, read_hostfile
from shardwise.launch.hosts.link import is_this_host
from shardwise.launch.hosts.variables import job_variables

_USUAL_HOSTFILE = Path("/job/hostfile")
_USUAL_RESTARTS = 10


@dataclass(frozen=True)
class LaunchPlan:
    flags: LaunchFlags
    slots: Slots
    remote: set[str]  # the hosts that ssh reaches
    command: list[str]
    variables: dict[str, str]
    elastic: list[int] | None
    cores: list[int] | None
    host_timeout: float
    name: str

    def orders(self, host: str, hosts: list[str], master_addr: str) -> Orders:
        """For one of the `hosts` that are there."""
        flags, variables = self.flags, self.variables
        if (flags.include or flags.exclude) and variables.get("CUDA_VISIBLE_DEVICES") != "":
            variables = variables | {"CUDA_VISIBLE_DEVICES": ",".join(map(str, self.slots[host]))}
        return Orders(
            job=self.name,
            command=self.command,
            variables=variables,
            ranks=len(self.slots[host]),
            host=host,
            host_number=hosts.index(host),
            hosts=len(hosts),
            master_addr=master_addr,
            master_port=flags.master_port or (USUAL_PORT if len(self.slots) > 1 else 0),
            elastic=self.elastic,
            max_restarts=(flags.max_restarts or _USUAL_RESTARTS) if self.elastic else 0,
            cores=self.cores,
            rank_logs=flags.rank_logs,
            host_timeout=self.host_timeout,
        )


def plan_launch(flags: LaunchFlags) -> LaunchPlan:
    flags, nodes = _under_slurm(flags)
    flags.check()
    if flags.master_addr:
        check_host(flags.master_addr, "--master_addr")
    variables, cores = job_variables(), _cores(flags)
    os.environ.update({name: value for name, value in variables.items() if name.startswith("SHARDWISE_")})
    seconds_from("SHARDWISE_TIMEOUT", 1)  # or each rank would refuse it, at each restart
    slots = _slots(flags, nodes, variables)
    if flags.no_ssh and not 0 <= flags.node_rank < len(slots):
        raise ConfigError(
            f"--no_ssh needs this host's place among the {len(slots)}: --node_rank 0 to {len(slots) - 1}."
        )
    remote = set() if flags.no_ssh else {host for host in slots if flags.force_multi or not is_this_host(host)}
    if len(slots) > 1:  # as under DeepSpeed, the current folder's modules can be imported
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, (os.getcwd(), variables.get("PYTHONPATH"))))
    # Launchers that were started one by one must come to the same name.
    name = f"{flags.master_addr or next(iter(slots))}:{flags.master_port}" if flags.no_ssh else uuid.uuid4().hex
    command = _command(flags, check=len(remote) < len(slots))
    elastic = _elastic(flags, len(slots))
    return LaunchPlan(flags, slots, remote, command, variables, elastic, cores, host_timeout_seconds(), name)


def _under_slurm(flags: LaunchFlags) -> tuple[LaunchFlags, list[str]]:
    """`srun shardwise launch` runs once on each node, so it is --no_ssh with Slurm's nodes."""
    if flags.node_rank >= 0:
        return flags, []
    if (count := mpi_processes()) > 1:
        raise ConfigError(
            f"MPI started {count} launchers, and each would run a job of its own. Let it start the script itself, with "
            "no launcher, or give each host's launcher --no_ssh and its --node_rank."
        )
    if started_by_mpi() or slurm_tasks() == 1:
        return flags, []
    if slurm_tasks() != len(nodes := slurm_nodes()):
        raise ConfigError(
            f"srun started {slurm_tasks()} launchers on {len(nodes)} node(s). Give it --ntasks-per-node=1, or let it "
            "start the script itself, with no launcher."
        )
    port = flags.master_port or slurm_port()
    return replace(flags, no_ssh=True, node_rank=slurm_number("SLURM_NODEID"), master_port=port), nodes


def _slots(flags: LaunchFlags, nodes: list[str], variables: dict[str, str]) -> Slots:
    hostfile = flags.hostfile or (_USUAL_HOSTFILE if not nodes and os.path.isfile(_USUAL_HOSTFILE) else None)
    if hostfile is not None:
        slots = read_hostfile(hostfile)
    else:
        # --include names devices by their own numbers, whichever are visible now.
        count = MAX_SLOTS if flags.num_gpus > 0 or ":" in flags.include else _devices(variables)
        slots = {node: list(range(count)) for node in nodes or ["localhost"]}
    slots = choose(slots, flags.include, flags.exclude)
    if flags.num_nodes > len(slots):
        raise ConfigError(f"--num_nodes is {flags.num_nodes}, but there are {len(slots)}. List more in a --hostfile.")
    names = list(slots)[: flags.num_nodes if flags.num_nodes > 0 else None]
    return {
        name: check_slot_count(flags.num_gpus, "--num_gpus") if flags.num_gpus > 0 else slots[name] for name in names
    }


def _devices(variables: dict[str, str]) -> int:
    os.environ.update({name: value for name, value in variables.items() if name == "CUDA_VISIBLE_DEVICES"})
    import torch

    return torch.cuda.device_count() or 1


def _command(flags: LaunchFlags, check: bool) -> list[str]:
    script, arguments = flags.script, flags.arguments or []
    if script == "shardwise" and not os.path.isfile(script):
        return [sys.executable, "-u", "-P", "-m", "shardwise", *arguments]
    if check and flags.no_python and not shutil.which(script):
        raise ConfigError(f"{script} is not a program that can be run. Check its path and its permissions.")
    if check and not flags.no_python and not flags.module and not os.path.exists(script):
        raise ConfigError(f"there is no script {script}. Check the path, or give --module or --no_python.")
    python = [sys.executable, "-u", *(["-m", "shardwise.compat.run"] * flags.as_deepspeed), *(["-m"] * flags.module)]
    script = os.path.join(os.curdir, script) if script.startswith("-") else script
    return [*([] if flags.no_python else python), script, *([] if flags.no_local_rank else [LOCAL_RANK]), *arguments]


def _elastic(flags: LaunchFlags, hosts: int) -> list[int] | None:
    if not flags.elastic_training:
        return None
    least, most = max(1, flags.min_elastic_nodes), flags.max_elastic_nodes if flags.max_elastic_nodes > 0 else hosts
    if least > min(most, hosts):
        limit = f"--max_elastic_nodes is {most}" if most < hosts else f"there are {hosts} host(s)"
        raise ConfigError(f"--min_elastic_nodes is {least}, but {limit}. Lower it.")
    return [least, min(most, hosts)]


def _cores(flags: LaunchFlags) -> list[int] | None:
    if not flags.bind_cores_to_rank:
        return None
    if not hasattr(os, "sched_setaffinity"):
        raise ConfigError("--bind_cores_to_rank works only on Linux. Drop it.")
    cores: set[int] = set()
    for part in flags.bind_core_list.split(",") if flags.bind_core_list is not None else ():
        match = re.fullmatch(r"([0-9]{1,4})(?:-([0-9]{1,4}))?", part.strip())
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise ConfigError(f"--bind_core_list: cannot read {part!r}. Write it as in 0-27,32-59.")
        cores.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return sorted(cores)
