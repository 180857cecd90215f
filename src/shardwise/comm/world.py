"""Starts torch's default process group from a launcher's variables, and chooses this rank's device."""

import atexit
import os
import socket
import sys
import threading
from collections.abc import Callable
from datetime import timedelta
from numbers import Real

import torch
import torch.distributed as dist

from shardwise.comm.attempts import fresh_store
from shardwise.comm.network import address_towards, interface_with, is_loopback, noticing_silence
from shardwise.comm.reminder import reminding
from shardwise.config.environment import host_timeout_seconds, is_elastic, seconds_from
from shardwise.config.launchers import USUAL_PORT, adopt_launcher_variables, has_a_place, launcher_number, mpi_processes
from shardwise.errors import ConfigError, RankError

_DEFAULT_TIMEOUT_SECONDS = 1800.0
_SLURM_BINDINGS = ("SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_BIND", "SLURM_NTASKS_PER_GPU")
_LEAVING_SECONDS = 20.0
_given_timeout: float | None = None


def timeout_seconds() -> float:
    """How long one rank waits for another that still lives."""
    return seconds_from("SHARDWISE_TIMEOUT", _given_timeout or _DEFAULT_TIMEOUT_SECONDS)


def choose_device() -> torch.device:
    """This rank's GPU, unless there is none or the process group was started without NCCL."""
    if not torch.cuda.is_available() or (dist.is_initialized() and "nccl" not in dist.get_backend_config()):
        return torch.device("cpu")
    index = launcher_number("LOCAL_RANK", torch.cuda.current_device())
    if torch.cuda.device_count() == 1 and any(map(os.environ.get, _SLURM_BINDINGS)):
        index = 0  # Slurm shows each task only its own
    if index >= torch.cuda.device_count():
        raise ConfigError(
            f"Local rank {index} has no GPU: this host shows {torch.cuda.device_count()}. Start fewer ranks, or set "
            "CUDA_VISIBLE_DEVICES to an empty string to train on the CPU."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = USUAL_PORT,
    verbose: bool = True,
    timeout: timedelta | float | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Joins the job that the launcher started. Safe to repeat. With no launcher the world is one rank, with no group.

    The arguments are DeepSpeed's. `timeout` is a timedelta or seconds, and `verbose` changes nothing.
    """
    global _given_timeout
    if timeout is not None:
        _given_timeout = _seconds(timeout)
    if dist.is_initialized():
        return
    if min(rank, world_size) < 0 and world_size != 1 and not has_a_place():
        if not auto_mpi_discovery and mpi_processes() > 1:
            raise ConfigError("MPI started these ranks, and each would train alone. Leave auto_mpi_discovery out.")
        adopt_launcher_variables(distributed_port, needs_address=init_method in (None, "env://"))
    if world_size < 0 and init_method is None and "WORLD_SIZE" not in os.environ:
        return
    if dist_init_required is False:
        raise ConfigError("dist_init_required is False, but torch.distributed is not initialized. Leave it out.")
    world_size = launcher_number("WORLD_SIZE", 1) if world_size < 0 else world_size
    rank = launcher_number("RANK", 0 if world_size == 1 else -1) if rank < 0 else rank
    if not 0 <= rank < world_size:
        raise ConfigError(
            f"The job has {world_size} rank(s), and this process {'has no rank' if rank < 0 else f'is rank {rank}'}. "
            "Set RANK and WORLD_SIZE for each process, or leave both to a launcher."
        )
    if init_method is None:
        os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
        os.environ.setdefault("MASTER_PORT", str(distributed_port))
        _point_gloo_at_network()
    backend = dist_backend or ("nccl" if choose_device().type == "cuda" else "gloo")
    try:
        with noticing_silence(host_timeout_seconds()), reminding(_not_joined(rank, world_size, init_method)):
            reused = init_method is None and is_elastic() and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
            store = fresh_store(rank, world_size, timeout_seconds()) if reused else None
            dist.init_process_group(backend, init_method, timedelta(seconds=timeout_seconds()), world_size, rank, store)
    except RuntimeError as error:
        raise RankError(
            f"Rank {rank} of {world_size} could not join the others: {error}. Check that all ranks started, and that "
            "they reach MASTER_ADDR at MASTER_PORT."
        ) from error
    atexit.register(_leave if backend == "gloo" else _leaving_in_time())  # gloo's threads can abort an exiting process


def _seconds(timeout: object) -> float:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if isinstance(seconds, bool) or not isinstance(seconds, Real) or not 0 < float(seconds) < 1e9:
        raise ConfigError(
            f"init_distributed got timeout={timeout!r}. Give a positive number of seconds, or a timedelta."
        )
    return float(seconds)


def _not_joined(rank: int, world_size: int, init_method: str | None) -> str:
    where = init_method or f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
    return (
        f"Rank {rank} is still waiting for all {world_size} ranks to join at {where}. Check that all have started and "
        "that rank 0 is on that host. A process that is meant to run alone needs RANK=0 and WORLD_SIZE=1."
    )


def _point_gloo_at_network() -> None:
    """Gloo listens at the address of the host's name, which many systems map to loopback."""
    if "GLOO_SOCKET_IFNAME" in os.environ:
        return
    own = address_towards(os.environ["MASTER_ADDR"])
    if own and not is_loopback(own) and is_loopback(address_towards(socket.gethostname())):
        os.environ.update({"GLOO_SOCKET_IFNAME": name} if (name := interface_with(own)) else {})


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _leaving_in_time() -> Callable[[], None]:
    """NCCL's shutdown may wait for a peer that is dead or busy. The thread starts now, as none can at the exit."""
    asked = threading.Event()

    def run() -> None:
        asked.wait()
        _leave()

    def leave() -> None:
        if not hasattr(sys, "last_value"):  # after an exception, the others are to notice at once
            asked.set()
            thread.join(_LEAVING_SECONDS)

    (thread := threading.Thread(target=run, name="shardwise-leave", daemon=True)).start()
    return leave
