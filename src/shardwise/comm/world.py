"""Starts torch's default process group from a launcher's variables, and chooses this rank's device."""

from __future__ import annotations

import atexit
import os
import socket
from datetime import timedelta

import torch
import torch.distributed as dist

from shardwise.comm.attempts import fresh_store
from shardwise.comm.network import address_towards, interface_with, is_loopback, noticing_silence
from shardwise.comm.slurm import adopt_slurm_variables
from shardwise.config.environment import host_timeout_seconds, is_elastic, seconds_from
from shardwise.errors import ConfigError, RankError

_DEFAULT_TIMEOUT_SECONDS = 1800.0
_given_timeout: float | None = None


def timeout_seconds() -> float:
    """How long one rank waits for another that still lives."""
    return seconds_from("SHARDWISE_TIMEOUT", _given_timeout or _DEFAULT_TIMEOUT_SECONDS)


def launcher_number(name: str, default: int) -> int:
    text = os.environ.get(name, "")
    if text and not text.isdecimal():
        raise ConfigError(f"The environment variable {name} is {text!r}, not a whole number. Start with torchrun.")
    return int(text) if text else default


def choose_device() -> torch.device:
    """This rank's GPU, unless there is none or the process group was started without NCCL."""
    if not torch.cuda.is_available() or (dist.is_initialized() and "nccl" not in dist.get_backend_config()):
        return torch.device("cpu")
    index = launcher_number("LOCAL_RANK", torch.cuda.current_device())
    if torch.cuda.device_count() == 1 and os.environ.get("SLURM_GPUS_PER_TASK") == "1":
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
    distributed_port: int = 29500,
    verbose: bool = True,
    timeout: timedelta | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Joins the job that the launcher started. Safe to repeat. With no launcher the world is one rank, with no group.

    The arguments are DeepSpeed's. `verbose` changes nothing, and MPI is not asked: start with
    `shardwise launch`, torchrun or Slurm's srun.
    """
    global _given_timeout
    if timeout is not None:
        _given_timeout = timeout.total_seconds()
    if dist.is_initialized():
        return
    if world_size < 0 and init_method is None:
        adopt_slurm_variables()
    if world_size < 0 and init_method is None and "WORLD_SIZE" not in os.environ:
        if auto_mpi_discovery and launcher_number("OMPI_COMM_WORLD_SIZE", 1) > 1:
            raise ConfigError("MPI started these ranks, and each would train alone. Start them with torchrun.")
        return
    if dist_init_required is False:
        raise ConfigError("dist_init_required is False, but torch.distributed is not initialized. Leave it out.")
    rank = launcher_number("RANK", 0) if rank < 0 else rank
    world_size = launcher_number("WORLD_SIZE", 1) if world_size < 0 else world_size
    if init_method is None:
        os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
        os.environ.setdefault("MASTER_PORT", str(distributed_port))
        _point_gloo_at_network()
    backend = dist_backend or ("nccl" if choose_device().type == "cuda" else "gloo")
    try:
        with noticing_silence(host_timeout_seconds()):
            reused = init_method is None and is_elastic() and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
            store = fresh_store(rank, world_size, timeout_seconds()) if reused else None
            dist.init_process_group(backend, init_method, timedelta(seconds=timeout_seconds()), world_size, rank, store)
    except RuntimeError as error:
        raise RankError(
            f"Rank {rank} of {world_size} could not join the others: {error}. Check that all ranks started, and that "
            "they reach MASTER_ADDR at MASTER_PORT."
        ) from error
    if backend == "gloo":  # its threads can abort an exiting process; NCCL's shutdown could wait for a dead peer
        atexit.register(_leave)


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
