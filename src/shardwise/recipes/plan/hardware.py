"""The machines that a plan is for."""

import math
import re
from dataclasses import dataclass
from typing import Literal

from shardwise.config.launchers import launcher_number
from shardwise.errors import ConfigError

Device = Literal["cpu", "cuda"]

_USUAL_RANKS_PER_HOST = 8
_SIZE = re.compile(r"(\d{1,15}(?:\.\d{0,15})?|\.\d{1,15}) *(?:([kmgt])(i?)b?|b)?", re.ASCII)
_LEAST_MEMORY = 10**6


@dataclass(frozen=True)
class Rates:
    """Round figures for one rank, in operations or bytes a second. They only put the choices in order."""

    fp32: float
    half: float
    memory: float
    within_host: float
    between_hosts: float
    to_host: float  # from a GPU
    disk: float  # the whole host's


RATES: dict[Device, Rates] = {
    "cuda": Rates(fp32=3e13, half=3e14, memory=1.5e12, within_host=1e11, between_hosts=1e10, to_host=1.5e10, disk=3e9),
    "cpu": Rates(fp32=5e10, half=5e10, memory=1e10, within_host=3e9, between_hosts=3e8, to_host=1e10, disk=1e9),
}


@dataclass(frozen=True)
class Hardware:
    device: Device
    ranks: int
    ranks_per_host: int
    memory: int  # of a rank
    host_memory: int | None = None  # None: not known, so not checked

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"


def ranks_per_host(ranks: int, given: int | None) -> int:
    if given is None:
        return max(count for count in range(1, _USUAL_RANKS_PER_HOST + 1) if ranks % count == 0)
    if given < ranks and ranks % given:
        raise ConfigError(
            f"--ranks-per-host {given} does not divide --ranks {ranks}. Plan for whole hosts, such as "
            f"--ranks {ranks // given * given}."
        )
    return min(given, ranks)


def parse_size(text: str, flag: str) -> int:
    """GB is 10^9 bytes, and GiB is 2^30. A number with no unit counts bytes."""
    match = _SIZE.fullmatch(text.strip().lower())
    if match is None:
        raise ConfigError(f"{flag} {text!r} is not a size. Write it as 24GB, 80GiB or 1.5TB.")
    number, prefix, binary = match.groups()
    size = round(float(number) * (1024 if binary else 1000) ** ("kmgt".index(prefix) + 1 if prefix else 0))
    if size < _LEAST_MEMORY:
        raise ConfigError(f"{flag} {text!r} is only {size:,} bytes. Give it a unit, as in 24GB.")
    return size


def this_machine(ranks: int) -> Hardware:
    """With hosts like this one, if a launcher has started the ranks."""
    import torch

    from shardwise.train.host_memory import host_memory

    on_host = math.gcd(ranks, launcher_number("LOCAL_WORLD_SIZE", ranks))
    if torch.cuda.is_available():
        return Hardware("cuda", ranks, on_host, torch.cuda.get_device_properties(0).total_memory, host_memory())
    return Hardware("cpu", ranks, on_host, host_memory() // on_host, None)


def usual_precision() -> Literal["fp32", "bf16"]:
    """In fp32 a GPU is slow, and its attention with grouped heads takes memory for the length squared."""
    import torch

    return "bf16" if torch.cuda.is_available() and torch.cuda.get_device_capability(0)[0] >= 8 else "fp32"
