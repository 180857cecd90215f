"""Ranks that srun or MPI started. The variables are those of Slurm 22.05, Open MPI 5.0 and MPICH 5.0."""

import json
import os
import pty
import signal
from contextlib import contextmanager
from datetime import timedelta
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import shardwise as sw
from shardwise.comm import get_mesh, world
from tests.launch.running import free_port
from tests.support.ranks import context, started

ALLOCATION = {"SLURM_JOB_ID": 7, "SLURM_JOB_NODELIST": "gpu[09-10]"}
SHELL = ALLOCATION | {"SLURM_PTY_PORT": 40525}


def srun(rank, tasks=2):
    step = {"SLURM_STEP_ID": 0, "SLURM_STEP_NODELIST": "localhost", "SLURM_STEP_NUM_TASKS": tasks, "SLURM_NODEID": 0}
    return ALLOCATION | step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank}


def open_mpi(rank, size=2, local_size=2):
    numbers = {"RANK": rank, "SIZE": size, "LOCAL_RANK": rank % local_size, "LOCAL_SIZE": local_size}
    return {f"OMPI_COMM_WORLD_{name}": number for name, number in numbers.items()}


def mpich(rank):
    return {"PMI_RANK": rank, "PMI_SIZE": 2, "MPI_LOCALRANKID": rank, "MPI_LOCALNRANKS": 2}


def as_text(variables):
    return {name: str(value) for name, value in variables.items()}


def join_and_add(variables, path, arguments):
    os.environ.update(as_text(variables), CUDA_VISIBLE_DEVICES="", SLURM_TASK_PID=str(os.getpid()))
    sw.init_distributed(**arguments)
    mesh = get_mesh()
    total = mesh.all_reduce(torch.tensor(10.0**mesh.rank)).item()
    path.write_text(json.dumps([mesh.rank, mesh.local_rank, total, mesh.peers and mesh.peers.timeout]))


def run_job(folder, variables_of, **arguments):
    port, paths = {"MASTER_PORT": free_port()}, [folder / str(rank) for rank in range(2)]
    with started(join_and_add, [(variables_of(rank) | port, paths[rank], arguments) for rank in range(2)]) as ranks:
        for process in ranks:
            process.join()
    return [json.loads(path.read_text()) for path in paths]


LAUNCHES = {
    "srun in salloc": lambda rank: srun(rank) | SHELL,
    "srun --mpi=pmi2": lambda rank: srun(rank) | {"PMI_RANK": rank, "PMI_SIZE": 2},
    "MPICH": mpich,
    "mpirun in an allocation": lambda rank: srun(1 - rank) | open_mpi(rank),
}


@pytest.mark.parametrize("launch", LAUNCHES)
def test_the_ranks_form_one_job(launch, tmp_path):
    assert run_job(tmp_path, LAUNCHES[launch]) == [[0, 0, 11, 1800], [1, 1, 11, 1800]]


def test_an_init_method_does_not_leave_each_rank_alone(tmp_path):
    assert run_job(tmp_path, srun, init_method=f"file://{tmp_path}/store") == [[0, 0, 11, 1800], [1, 1, 11, 1800]]


def test_a_timeout_may_be_seconds(tmp_path):
    assert run_job(tmp_path, srun, timeout=600) == [[0, 0, 11, 600], [1, 1, 11, 600]]


@pytest.mark.parametrize("timeout", ["60", 0, -1.0, True, float("nan"), timedelta(0), timedelta.max])
def test_a_timeout_that_is_no_time_is_refused(timeout):
    with pytest.raises(sw.ConfigError, match="positive number of seconds"):
        sw.init_distributed(timeout=timeout)


def place(variables, **arguments):
    """The rank, the size and the address at which this process would join. None if it runs alone."""
    with (
        patch.dict(os.environ, as_text(variables), GLOO_SOCKET_IFNAME="lo"),
        patch.object(dist, "is_initialized", return_value=False),
        patch.object(dist, "init_process_group") as join,
        patch.object(world, "atexit"),
    ):
        sw.init_distributed("gloo", **arguments)
        if not join.called:
            return None
        *_, size, rank, _ = join.call_args.args
        return rank, size, os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (ALLOCATION | {"SLURM_NTASKS": 2, "SLURM_PROCID": 0}, None),
        (srun(0, 3) | SHELL | {"SLURM_GTIDS": 0, "SLURM_STEP_TASKS_PER_NODE": 3}, None),  # sbatch, from srun's shell
        (srun(0, 3) | {"SLURM_GTIDS": 0, "SLURM_STEP_TASKS_PER_NODE": "1(x3)"}, (0, 3, "localhost")),
        (srun(1) | open_mpi(0, 1, 1), None),
        (srun(1) | open_mpi(5, 8, 4), (5, 8, "gpu09")),
        (srun(0, 1) | mpich(1), (1, 2, "127.0.0.1")),
        (open_mpi(5, 8, 4) | {"MASTER_ADDR": "first"}, (5, 8, "first")),
        ({name.replace("OMPI", "MV2"): value for name, value in open_mpi(1).items()}, (1, 2, "127.0.0.1")),
        (srun(1) | {"PMIX_RANK": 1}, (1, 2, "localhost")),
        (srun(1) | open_mpi(1) | {"RANK": 6, "WORLD_SIZE": 8, "MASTER_ADDR": "torchrun"}, (6, 8, "torchrun")),
    ],
)
def test_the_innermost_launcher_gives_the_place(variables, expected):
    found = place(variables)
    assert (found and found[:3]) == expected


@pytest.mark.parametrize(
    ("variables", "arguments", "message"),
    [
        (open_mpi(5, 8, 4), {}, "-x MASTER_ADDR"),
        ({"PMI_RANK": 1, "PMI_SIZE": 2, "MASTER_ADDR": "first"}, {}, "Set LOCAL_RANK"),
        ({"PMIX_RANK": 0}, {}, "each would train alone"),
        (srun(0, 1) | {"PMI_ID": 1, "MPI_LOCALNRANKS": 2}, {}, "each would train alone"),  # mpiexec -pmi-port
        (mpich(1), {"auto_mpi_discovery": False}, "each would train alone"),
        (mpich(2), {}, "is rank 2"),
        (mpich(0) | {"PMI_SIZE": "two"}, {}, "PMI_SIZE is 'two'"),
        ({"WORLD_SIZE": 2}, {}, "has no rank"),
    ],
)
def test_a_place_that_cannot_be_told_is_refused(variables, arguments, message):
    with pytest.raises(sw.ConfigError, match=message):
        place(variables, **arguments)


def test_mpi_jobs_on_one_host_meet_at_ports_of_their_own():
    jobs = [(0, "prterun-a-1@1"), (1, "prterun-a-1@1"), (0, "prterun-a-2@1")]
    first, same, other = (place(open_mpi(rank) | {"PMIX_NAMESPACE": name})[-1] for rank, name in jobs)
    assert first == same != other
    assert place(open_mpi(0) | {"PMIX_NAMESPACE": "a"}, distributed_port=1234)[-1] == 1234


def be_a_task(with_terminal, pipe):
    os.setsid()
    if with_terminal:
        _, follower = pty.openpty()
        os.open(os.ttyname(follower), os.O_RDWR)  # which makes it the session's
    pipe.send(place(srun(0) | SHELL | {"SLURM_TASK_PID": os.getpid()}))
    signal.pause()


@contextmanager
def task(with_terminal):
    ours, theirs = context.Pipe()
    with started(be_a_task, [(with_terminal, theirs)]) as (process,):
        theirs.close()
        yield process.pid, ours.recv()


@pytest.mark.skipif(not os.path.exists("/proc/self/stat"), reason="reads /proc")
@pytest.mark.parametrize("with_terminal", [False, True])
def test_only_a_command_typed_into_the_shell_of_srun_runs_alone(with_terminal):
    with task(with_terminal) as (pid, own_place):
        in_another_group = place(srun(0) | SHELL | {"SLURM_TASK_PID": pid})
    assert own_place[:2] == (0, 2)
    assert in_another_group == (None if with_terminal else own_place)
