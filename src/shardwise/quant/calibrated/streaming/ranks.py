"""The ranks that share the work. Each takes some of the batches, and some of the matrices."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import safetensors.torch
import torch
from torch import Tensor

from shardwise.comm import Mesh

T = TypeVar("T")


class Ranks:
    """With no mesh it is one rank, which joins no process group. All methods but `own` are collective."""

    def __init__(self, mesh: Mesh | None = None) -> None:
        self._mesh = mesh
        self.rank, self.size = (0, 1) if mesh is None else (mesh.rank, mesh.world_size)

    def own(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.rank :: self.size]

    def together(self, label: str) -> AbstractContextManager[None]:
        """An exception that any rank raises in this block is raised on all of them."""
        return nullcontext() if self._mesh is None else self._mesh.together(label)

    def from_first(self, value: Any) -> Any:
        """Rank 0's JSON value."""
        return value if self._mesh is None else self._mesh.share(None if self.rank else value)[0]

    def sum(self, tensor: Tensor) -> Tensor:
        """In place."""
        return tensor if self._mesh is None or not tensor.numel() else self._mesh.all_reduce(tensor)

    def gather(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """The tensors of all ranks, on the device."""
        if (mesh := self._mesh) is None:
            return tensors
        apart = {name: each.to("cpu", copy=True).contiguous() for name, each in tensors.items()}
        content, everyones = safetensors.torch.save(apart), dict[str, Tensor]()
        for rank, length in enumerate(mesh.share(len(content))):
            room = bytearray(content if rank == self.rank else length)
            moved = (staged := torch.frombuffer(room, dtype=torch.uint8)).to(mesh.device)
            mesh.broadcast(moved, rank, "gathering results")
            staged.copy_(moved)
            everyones |= {name: each.to(mesh.device) for name, each in safetensors.torch.load(bytes(room)).items()}
        return everyones


ALONE = Ranks()
