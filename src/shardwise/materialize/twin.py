"""A transformers model built again from its config, on meta, to see what its constructor alone does."""

import copy
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import nn

from shardwise.materialize.conversion import is_transformers_model
from shardwise.materialize.recording.replay import default_dtype
from shardwise.policy.tree import dotted

_WRAPPERS = re.compile(r"\b(base_layer|original_module|modules_to_save\.[^.]+|_orig_mod|_checkpoint_wrapped_module)\.")


def plain_name(name: str) -> str:
    """Without the wrappers of PEFT, torch.compile and activation checkpointing."""
    return _WRAPPERS.sub("", name)


def named_tensors(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Parameters, then buffers. A tie comes under each of its names."""
    yield from module.named_parameters(prefix, remove_duplicate=False)
    yield from module.named_buffers(prefix, remove_duplicate=False)


def twin_tensors(
    model: nn.Module, names: set[str], dtype: torch.dtype, initialized: bool = False
) -> dict[str, torch.Tensor]:
    """For each of `names` that a class of transformers made, that tensor of a model newly built in `dtype`."""
    found: dict[str, torch.Tensor] = {}
    for prefix, root in _roots(model, ""):
        if wanted := [name for name, _ in named_tensors(root, prefix) if name in names]:
            with ThreadPoolExecutor(1) as thread:  # in which no `OnDevice`, `zero.Init` or mode of the caller's holds
                twin = thread.submit(_build, root, dtype, initialized).result()
            theirs = {} if twin is None else {plain_name(name): each for name, each in named_tensors(twin, prefix)}
            found |= {name: theirs[plain_name(name)] for name in wanted if plain_name(name) in theirs}
    return found


def _roots(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """The constructor of a user's subclass may do anything, so it is not run again."""
    if is_transformers_model(module) and type(module).__module__.startswith("transformers."):
        yield prefix, module
    else:
        for name, child in module.named_children():
            yield from _roots(child, dotted(prefix, name))


def _build(model: Any, dtype: torch.dtype, initialized: bool) -> nn.Module | None:
    from transformers.modeling_utils import set_zero3_state

    try:
        configs = [config := copy.deepcopy(model.config)]
        for each in configs:
            each.dtype, each._attn_implementation = dtype, "eager"
            configs += [inner for key in each.sub_configs if (inner := getattr(each, key, None)) is not None]
        with torch.random.fork_rng(devices=[]), set_zero3_state(), default_dtype(dtype), torch.device("meta"):
            twin = type(model)(config)
            if initialized:
                twin.initialize_weights()
    except Exception:  # a class that takes more than a config, or a config that has been edited since
        return None
    return twin
