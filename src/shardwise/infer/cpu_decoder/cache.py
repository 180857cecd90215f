"""The fused decoder's keys and values, in pages."""

import torch

from shardwise.comm.buffers import allocate
from shardwise.errors import UsageError
from shardwise.infer.decoding import KVCache
from shardwise.kernels.decoder.program import PAGE, Program, Workspace


class PagedCache(KVCache):
    """Memory is touched only as the slots fill."""

    def __init__(self, program: Program, slots: int, capacity: int, dtype: torch.dtype) -> None:
        super().__init__(slots, capacity)
        self.program, self.workspace = program, Workspace()
        self.pages = self._empty(capacity, dtype)

    @property
    def dtype(self) -> torch.dtype:
        return self.pages.dtype

    @property
    def used_bytes(self) -> int:
        return sum(self.lengths) * self.program.token_size * self.pages.itemsize

    def widen(self) -> None:
        """Changes to fp32, for a model whose keys, values or scores are too large for fp16."""
        with self.lock:
            self._move_to(self._empty(self.capacity, torch.float32))

    def _reserve(self, capacity: int) -> None:
        if capacity > self.pages.shape[1] * PAGE:
            self._move_to(self._empty(capacity, self.dtype))

    def _empty(self, capacity: int, dtype: torch.dtype) -> torch.Tensor:
        slots, pages, size = len(self.lengths), -(-capacity // PAGE), self.program.page_size
        wanted = slots * pages * size * dtype.itemsize
        try:
            memory = allocate(wanted, torch.device("cpu"))
        except (RuntimeError, TypeError) as error:
            raise UsageError(
                f"A cache for {slots} sequence(s) of {capacity} tokens takes {wanted / 1e9:.1f} GB, which this machine "
                "cannot give. Ask for fewer tokens, or for fewer sequences at a time."
            ) from error
        return memory.view(dtype).view(slots, pages, size)

    def _move_to(self, pages: torch.Tensor) -> None:
        for slot, length in enumerate(self.lengths):
            used = -(-length // PAGE)
            pages[slot, :used] = self.pages[slot, :used]
        self.pages = pages
