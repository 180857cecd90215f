"""Long-lived memory: allocated once, and reused only when no tensor refers to it any more."""

import ctypes
import math
import mmap
from collections.abc import Sequence

import torch

from shardwise.torch_internals import storage_address, storage_users

ALIGNMENT = 64
_HUGE_PAGE = 2 << 20


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def allocate(size: int, device: torch.device) -> torch.Tensor:
    """`size` uninitialized bytes. On the host they ask for huge pages, since every step streams through them."""
    with torch.inference_mode(False):
        memory = torch.empty(size, dtype=torch.uint8, device=device)
    if device.type == "cpu" and size >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        skip = -memory.data_ptr() % mmap.PAGESIZE
        length = (size - skip) // mmap.PAGESIZE * mmap.PAGESIZE
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(memory.data_ptr() + skip), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE
        )
    return memory


Spec = tuple[Sequence[int], torch.dtype]


def sizes_of(specs: Sequence[Spec]) -> list[int]:
    return [math.prod(shape) * dtype.itemsize for shape, dtype in specs]


def packed_size(specs: Sequence[Spec]) -> int:
    return sum(map(aligned, sizes_of(specs)))


def carve(memory: torch.Tensor, specs: Sequence[Spec]) -> list[torch.Tensor]:
    """Tensors that lie back to back in `memory`. They are not views, so each counts its own in-place edits."""
    storage, offset, tensors = memory.untyped_storage(), 0, []
    with torch.inference_mode(False):
        for shape, dtype in specs:
            tensor = torch.empty(0, dtype=dtype, device=memory.device)
            tensors.append(tensor.set_(storage, offset // dtype.itemsize, tuple(shape)))  # type: ignore[call-overload]
            offset += aligned(tensor.nbytes)
    return tensors


def zeros_back_to_back(specs: Sequence[Spec], device: torch.device) -> list[torch.Tensor]:
    return carve(allocate(packed_size(specs), device).zero_(), specs)


class Buffer:
    """Bytes that know how many tensors share them."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.memory = allocate(size, device)
        self.storage, self.address = self.memory.untyped_storage(), storage_address(self.memory)
        self._own_references = storage_users(self.storage)

    @property
    def users(self) -> int:
        return storage_users(self.storage) - self._own_references


class Staging:
    """Scratch memory for collectives in flight. A piece is free again when its last tensor is dropped."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffers: list[Buffer] = []

    def acquire(self, size: int) -> torch.Tensor:
        fitting = [buffer for buffer in self._buffers if not buffer.users and len(buffer.memory) >= size]
        if not fitting:
            self._buffers = [buffer for buffer in self._buffers if buffer.users]
            self._buffers.append(Buffer(size, self._device))
            fitting = self._buffers[-1:]
        return carve(min(fitting, key=lambda buffer: len(buffer.memory)).memory, [((size,), torch.uint8)])[0]
