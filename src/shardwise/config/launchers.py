"""Turns what srun or an MPI launcher tells a process into torchrun's variables, which everything else reads."""

import os
import zlib
from typing import NamedTuple

from shardwise.config.slurm import expand_nodes, slurm_nodes, slurm_number, slurm_port, slurm_tasks
from shardwise.errors import ConfigError

USUAL_PORT = 29500
LOOPBACK = "127.0.0.1"


class _Names(NamedTuple):
    size: str
    rank: str
    local_size: str
    local_rank: str


_MPI = [
    *(_Names(*(f"{mpi}_COMM_WORLD_{name.upper()}" for name in _Names._fields)) for mpi in ("OMPI", "MV2")),
    _Names("PMI_SIZE", "PMI_RANK", "MPI_LOCALNRANKS", "MPI_LOCALRANKID"),  # Hydra, of MPICH and Intel MPI
]


def launcher_number(name: str, default: int) -> int:
    text = os.environ.get(name, "")
    if text and not text.isdecimal():
        raise ConfigError(f"The environment variable {name} is {text!r}, not a whole number. Start with torchrun.")
    return int(text) if text else default


def has_a_place() -> bool:
    return {"RANK", "WORLD_SIZE"} <= os.environ.keys()


def started_by_mpi() -> bool:
    """Also for a single process. Slurm's variables then describe the allocation or MPI's daemons, and not the ranks."""
    return _mpi_names() is not None or _is_unreadable_mpi()


def mpi_processes() -> int:
    if _is_unreadable_mpi():
        raise ConfigError(
            "MPI started these ranks without saying which of how many each is, so each would train alone. Set RANK, "
            "LOCAL_RANK, WORLD_SIZE and MASTER_ADDR from the launcher's variables, or start the job with torchrun."
        )
    return 1 if (names := _mpi_names()) is None else launcher_number(names.size, 1)


def adopt_launcher_variables(port: int = USUAL_PORT, needs_address: bool = True) -> None:
    """Sets what torchrun would, unless a launcher has. An address and a port that are set already stay."""
    if has_a_place() or (mpi_processes() if started_by_mpi() else slurm_tasks()) == 1:
        return
    names = _mpi_names()
    variables = _from_slurm() if names is None else _from_mpi(names, port, needs_address)
    os.environ.update({name: str(value) for name, value in variables.items()})


def _from_slurm() -> dict[str, int | str]:
    numbers = {"RANK": "SLURM_PROCID", "LOCAL_RANK": "SLURM_LOCALID", "GROUP_RANK": "SLURM_NODEID"}
    return {
        **{ours: slurm_number(theirs) for ours, theirs in numbers.items()},
        "WORLD_SIZE": slurm_tasks(),
        "MASTER_ADDR": os.environ.get("MASTER_ADDR") or slurm_nodes()[0],
        "MASTER_PORT": os.environ.get("MASTER_PORT") or slurm_port(),
    }


def _from_mpi(names: _Names, port: int, needs_address: bool) -> dict[str, int | str]:
    size, rank = launcher_number(names.size, 1), launcher_number(names.rank, 0)
    local_size = launcher_number(names.local_size, 0)
    address = os.environ.get("MASTER_ADDR") or (LOOPBACK if local_size == size else _first_allocated_node())
    if needs_address and not address:
        raise ConfigError(
            f"MPI started {size} ranks, and does not say where rank 0 is. Give every rank that host's name, as in "
            "`mpirun -x MASTER_ADDR=HOST` or `mpiexec -genv MASTER_ADDR HOST`."
        )
    local_rank = launcher_number(names.local_rank, launcher_number("LOCAL_RANK", -1))
    if local_rank < 0 and address not in (LOOPBACK, "localhost"):
        raise ConfigError(
            f"MPI started {size} ranks, and {names.local_rank} does not say which this one is on its host. Set "
            "LOCAL_RANK from the launcher's own variable, or start the job with torchrun."
        )
    return {
        "RANK": rank,
        "WORLD_SIZE": size,
        "LOCAL_RANK": rank if local_rank < 0 else local_rank,
        "MASTER_PORT": os.environ.get("MASTER_PORT") or (_mpi_port() if port == USUAL_PORT else port),
        **({"MASTER_ADDR": address} if address else {}),
        **({"LOCAL_WORLD_SIZE": local_size} if local_size else {}),
    }


def _mpi_names() -> _Names | None:
    names = next((names for names in _MPI if {names.size, names.rank} <= os.environ.keys()), None)
    if names is None or names.local_rank in os.environ or not names.size.startswith("PMI"):
        return names
    # `srun --mpi=pmi2` repeats its own numbers in these variables.
    pairs = (names.size, "SLURM_STEP_NUM_TASKS"), (names.rank, "SLURM_PROCID")
    return None if all(os.environ[ours] == os.environ.get(slurms) for ours, slurms in pairs) else names


def _is_unreadable_mpi() -> bool:
    if _mpi_names() is not None:
        return False
    counts = [name for names in _MPI for name in (names.size, names.local_size) if name != "PMI_SIZE"]
    unexplained = "SLURM_STEP_NUM_TASKS" not in os.environ  # srun speaks these protocols too
    return any(launcher_number(name, 1) > 1 for name in counts) or (
        unexplained and any(name in os.environ for name in ("PMI_SIZE", "PMI_RANK", "PMI_ID", "PMIX_RANK"))
    )


def _first_allocated_node() -> str:
    """Not the step's first: Open MPI's step has no daemon on the node where mpirun itself runs."""
    nodes = os.environ.get("SLURM_JOB_NODELIST")
    return expand_nodes(nodes)[0] if nodes else ""


def _mpi_port() -> int:
    """Keeps jobs that share a host apart, where the launcher gives a job a name."""
    name = os.environ.get("PMIX_NAMESPACE") or os.environ.get("SLURM_JOB_ID")
    return 20000 + zlib.crc32(name.encode(errors="replace")) % 9000 if name else USUAL_PORT
