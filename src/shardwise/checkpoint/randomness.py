"""The state of a rank's global random generators."""

from __future__ import annotations

import hashlib
import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch


def capture_random(device: torch.device) -> dict[str, Any]:
    state = {"torch": torch.get_rng_state(), "python": random.getstate(), "numpy": np.random.get_state(legacy=False)}
    if device.type == "cuda":
        state["cuda"] = torch.cuda.get_rng_state(device)
    return state


def restore_random(state: Mapping[str, Any], device: torch.device, data_rank: int) -> None:
    if "torch" in state:
        torch.set_rng_state(state["torch"])
    if "python" in state:
        random.setstate(state["python"])
    if "numpy" in state:
        np.random.set_state(state["numpy"])
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)
    elif device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(_seed(state, 0) + data_rank)


def branch_random(state: Mapping[str, Any], device: torch.device, data_rank: int, step: int) -> None:
    """For another mesh, where no saved stream is this rank's: a new one for each data rank, the same on every try."""
    seed = _seed(state, step) + data_rank  # not hashed in, since torch reads 32 bits and hashes could collide there
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed([seed % 2**32, seed >> 32, 1])  # without the 1, this would be Python's stream
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def _seed(state: Mapping[str, Any], step: int) -> int:
    saved = b"".join(state[name].numpy().tobytes() for name in ("torch", "cuda") if name in state)
    return int.from_bytes(hashlib.blake2b(saved + str(step).encode(), digest_size=7).digest())
