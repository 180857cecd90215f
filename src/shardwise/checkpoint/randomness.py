"""The state of a rank's global random generators."""

import hashlib
import random
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64_hexdigest


def capture_random(device: torch.device) -> dict[str, Any]:
    state = {"torch": torch.get_rng_state(), "python": random.getstate(), "numpy": np.random.get_state(legacy=False)}
    if device.type == "cuda":
        state["cuda"] = torch.cuda.get_rng_state(device)
    return state


def digest_random(state: Mapping[str, Any]) -> dict[str, str]:
    def content(value: Any) -> bytes:
        if isinstance(value, dict):
            return b",".join(map(content, value.values()))
        return np.asarray(value).tobytes() if isinstance(value, torch.Tensor | np.ndarray) else repr(value).encode()

    return {name: xxh3_64_hexdigest(content(value)) for name, value in state.items()}


def equal_generators(digests: Sequence[Mapping[str, str]]) -> list[str]:
    """Those that are in one state on all these ranks, as when a script seeds them alike to make the same choices."""
    return [name for name, digest in digests[0].items() if all(other.get(name) == digest for other in digests)]


def restore_random(state: Mapping[str, Any], device: torch.device) -> None:
    if "torch" in state:
        torch.set_rng_state(state["torch"])
    if "python" in state:
        random.setstate(state["python"])
    if "numpy" in state:
        np.random.set_state(state["numpy"])
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)


def resume_random(
    state: Mapping[str, Any], kept: Collection[str], device: torch.device, data_rank: int, step: int
) -> None:
    """The generators in `kept` go on from `state`. The others get this data rank's own seed, the same on every try."""
    seed = _seed(state, step) + data_rank  # not hashed in, since torch reads 32 bits and hashes could collide there
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed([seed % 2**32, seed >> 32, 1])  # without the 1, this would be Python's stream
    if device.type == "cuda":
        follows_torch = "cuda" not in state and "torch" in kept  # saved without a GPU: alike wherever that one is
        torch.cuda.default_generators[device.index].manual_seed(_seed(state, step) if follows_torch else seed)
    restore_random({name: value for name, value in state.items() if name in kept}, device)


def _seed(state: Mapping[str, Any], step: int) -> int:
    saved = b"".join(state[name].numpy().tobytes() for name in ("torch", "cuda") if name in state)
    return int.from_bytes(hashlib.blake2b(saved + str(step).encode(), digest_size=7).digest())
