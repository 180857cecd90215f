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
        self.pages = self._empty(capacity, dtype, 0)
        self.wide_layers = 0  # so many of the first are in fp32, in an fp16 cache

    @property
    def dtype(self) -> torch.dtype:
        return self.pages.dtype

    @property
    def used_bytes(self) -> int:
        token_size = self.program.token_size + self.wide_layers * self.program.layer_size // PAGE
        return sum(self.lengths) * token_size * self.pages.itemsize

    def widen(self, first_alone: bool = False) -> None:
        """Changes to fp32, for keys, values or scores that are too large for fp16. Often only the first layer's are."""
        with self.lock:
            self._move_to(self.capacity, self.dtype if first_alone else torch.float32, int(first_alone))

    def _reserve(self, capacity: int) -> None:
        if capacity > self.pages.shape[1] * PAGE:
            self._move_to(capacity, self.dtype, self.wide_layers)

    def _empty(self, capacity: int, dtype: torch.dtype, wide_layers: int) -> torch.Tensor:
        slots, pages = len(self.lengths), -(-capacity // PAGE)
        size = self.program.page_size + wide_layers * self.program.layer_size
        wanted = slots * pages * size * dtype.itemsize
        try:
            memory = allocate(wanted, torch.device("cpu"))
        except (RuntimeError, TypeError) as error:
            raise UsageError(
                f"A cache for {slots} sequence(s) of {capacity} tokens takes {wanted / 1e9:.1f} GB, which this machine "
                "cannot give. Ask for fewer tokens, or for fewer sequences at a time."
            ) from error
        return memory.view(dtype).view(slots, pages, size)

    def _move_to(self, capacity: int, dtype: torch.dtype, wide_layers: int) -> None:
        pages = self._empty(capacity, dtype, wide_layers)
        for slot, length in enumerate(self.lengths):
            used = -(-length // PAGE)
            new, old = (
                self._parts(pages[slot, :used], wide_layers),
                self._parts(self.pages[slot, :used], self.wide_layers),
            )
            for to, values in zip(new, old, strict=True):
                to.copy_(values)
        self.pages, self.wide_layers = pages, wide_layers

    def _parts(self, pages: torch.Tensor, wide_layers: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The first layer's, and the rest."""
        end = (1 + wide_layers) * self.program.layer_size
        return pages[:, :end].view(torch.float32) if wide_layers else pages[:, :end], pages[:, end:]
