"""Starts torch's default process group from a launcher's variables, and chooses this rank's device."""

from __future__ import annotations

import atexit
import math
import os
from datetime import timedelta

import torch
import torch.distributed as dist

from shardwise.errors import ConfigError, RankError

_DEFAULT_TIMEOUT_SECONDS = 1800.0
_given_timeout: float | None = None


def timeout_seconds() -> float:
    """How long one rank waits for another that still lives."""
    text = os.environ.get("SHARDWISE_TIMEOUT")
    if not text:
        return _given_timeout or _DEFAULT_TIMEOUT_SECONDS
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < 1e9:
        raise ConfigError(f"SHARDWISE_TIMEOUT is {text!r}. Give a positive number of seconds.")
    return seconds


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

    The arguments are DeepSpeed's. `verbose` changes nothing, and MPI is not asked: start with torchrun.
    """
    global _given_timeout
    if timeout is not None:
        _given_timeout = timeout.total_seconds()
    if dist.is_initialized():
        return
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
    backend = dist_backend or ("nccl" if choose_device().type == "cuda" else "gloo")
    try:
        dist.init_process_group(backend, init_method, timedelta(seconds=timeout_seconds()), world_size, rank)
    except RuntimeError as error:
        raise RankError(
            f"Rank {rank} of {world_size} could not join the others: {error}. Check that all ranks started, and that "
            "they reach MASTER_ADDR at MASTER_PORT."
        ) from error
    if backend == "gloo":  # its threads can abort an exiting process; NCCL's shutdown could wait for a dead peer
        atexit.register(_leave)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
