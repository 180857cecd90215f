"""`get_accelerator()`: the same few calls on a GPU and on a CPU."""

import resource
import sys
from typing import Any

import psutil
import torch

from shardwise.comm.world import choose_device
from shardwise.compat.names import MissingName


class _Accelerator:
    """What is not defined here is `torch.cuda`'s or `torch.cpu`'s: `synchronize`, `set_device`, `Stream` and so on."""

    _name: str

    def __getattr__(self, name: str) -> Any:
        if (found := getattr(torch.get_device_module(self._name), name, None)) is None:
            raise MissingName(f"get_accelerator() has no {name} on this device ({self._name}). Call torch directly.")
        return found

    def device_name(self, device_index: int | str | None = None) -> str:
        return self._name if device_index is None or self._name == "cpu" else f"{self._name}:{device_index}"

    def current_device_name(self) -> str:
        return self.device_name(self.current_device())

    def on_accelerator(self, tensor: torch.Tensor) -> bool:
        return tensor.device.type == self._name

    def is_fp16_supported(self) -> bool:
        return True


class _Gpu(_Accelerator):
    _name = "cuda"

    def communication_backend_name(self) -> str:
        return "nccl"

    def total_memory(self, device_index: int | None = None) -> int:
        return torch.cuda.mem_get_info(device_index)[1]

    def pin_memory(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.pin_memory()


class _Cpu(_Accelerator):
    """Its memory figures are those of the whole process."""

    _name = "cpu"

    def communication_backend_name(self) -> str:
        return "gloo"

    def is_bf16_supported(self) -> bool:
        return True

    def manual_seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    manual_seed_all = manual_seed

    def empty_cache(self) -> None:
        """There is none."""

    def total_memory(self, device_index: int | None = None) -> int:
        return psutil.virtual_memory().total

    def memory_allocated(self, device_index: int | None = None) -> int:
        return psutil.Process().memory_info().rss

    def max_memory_allocated(self, device_index: int | None = None) -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    memory_reserved, max_memory_reserved = memory_allocated, max_memory_allocated

    def pin_memory(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor


def get_accelerator() -> Any:
    """The kind of device that this rank trains on."""
    return _Gpu() if choose_device().type == "cuda" else _Cpu()
