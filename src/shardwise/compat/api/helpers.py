"""Small things that scripts and libraries import from DeepSpeed."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import StrEnum
from typing import Any

import torch
from torch import nn

from shardwise.compat.api.accelerator import get_accelerator
from shardwise.compat.api.collectives import get_rank
from shardwise.errors import ConfigError, DataError
from shardwise.torch_internals import tree_map_only

VALID_LR_SCHEDULES = ["LRRangeTest", "OneCycle", "WarmupLR", "WarmupDecayLR", "WarmupCosineLR"]
logger = logging.getLogger("shardwise")
# The arguments of `engine.offload_states`.
OffloadDeviceEnum = StrEnum("OffloadDeviceEnum", "none cpu nvme")
OffloadStateTypeEnum = StrEnum(
    "OffloadStateTypeEnum", "optim_states hp_params lp_params lp_grads contiguous_grad_buffer"
)


def log_dist(message: str, ranks: Sequence[int] | None = None, level: int = logging.INFO) -> None:
    """Logs on these ranks. -1 stands for all."""
    if not torch.distributed.is_initialized() or {-1, get_rank()} & set(ranks or ()):
        logger.log(level, "[Rank %d] %s", get_rank(), message)


def see_memory_usage(message: str, force: bool = False) -> None:
    if force and get_rank() == 0:
        device = get_accelerator()
        now, peak = device.memory_allocated() / 2**30, device.max_memory_allocated() / 2**30
        print(f"{message}: {now:.2f} GiB in use on {device.current_device_name()}, at most {peak:.2f} GiB", flush=True)


def move_to_device(item: Any, device: torch.device | str) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), item)


def set_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Sequence[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    """Returns the modules of these classes. They need no mark: ranks may take different paths through any module."""
    found = [
        module
        for module in model.modules()
        if any(
            kind == type(module).__name__ if isinstance(kind, str) else isinstance(module, kind)
            for kind in leaf_module_classes
        )
    ]
    if not found and raise_if_not_found:
        raise ConfigError(f"The model has no module of the classes {list(leaf_module_classes)}. Check their names.")
    return found


def clone_tensors_for_torch_save(item: Any, device: torch.device | str = "cpu") -> Any:
    """Copies of the tensors in `item`. Tied ones stay one tensor, by which transformers knows to save it once."""
    copies: dict[object, torch.Tensor] = {}

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.detach()
        place = tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
        if place not in copies:
            copies[place] = tensor.to(device, copy=True)
        return copies[place]

    return tree_map_only(torch.Tensor, copy, item)


def zero_wrapper_for_fp_tensor_constructor(function: Callable[..., Any], *_: Any, **__: Any) -> Callable[..., Any]:
    """Transformers swaps this for its own, to protect rotary tables. Our `zero.Init` leaves constructors alone."""
    return function


class RepeatingLoader:
    """Starts `loader` again whenever it ends."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader, self._batches = loader, iter(loader)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        for batch in self._batches:
            return batch
        self._batches = iter(self.loader)
        for batch in self._batches:
            return batch
        raise DataError("The loader gave no batch when it was started again. Pass a loader, not an iterator.")
