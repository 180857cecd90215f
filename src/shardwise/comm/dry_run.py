"""The first rank of a mesh whose other ranks do not exist. Its collectives move nothing, and count what they would."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch

from shardwise.comm.mesh import Mesh
from shardwise.comm.partners import Partners
from shardwise.comm.transports.base import Alone, Gather, Messages, Reduce, ReduceOp, Transport, Work
from shardwise.comm.transports.process_group import Bucketed, PointToPoint
from shardwise.comm.transports.shared_memory import SharedMemory
from shardwise.layout import DATA, Axes, MeshShape


class DryMesh(Mesh):
    """It has groups and transports, and no collectives over all ranks."""

    def __init__(self, shape: MeshShape, device: torch.device, ranks_per_host: int) -> None:
        self.shape, self.device, self._ranks_per_host = shape, device, ranks_per_host
        self.rank, self.world_size, self.data_rank, self.data_size = 0, shape.ranks, 0, shape.size(*DATA)
        # Told of a transport's axes, and of the bytes that a ring would send.
        self.on_send: Callable[[Axes, int], None] = lambda axes, size: None
        self._of_experts: dict[int, Mesh] = {1: self}
        self.partners = Partners(self.transport(*shape.other(*DATA)), _Unanimous())

    def of_experts(self, size: int) -> Mesh:
        if size not in self._of_experts:
            mesh = self._of_experts[size] = DryMesh(self.shape.with_experts(size), self.device, self._ranks_per_host)
            mesh.on_send = lambda axes, sent: self.on_send(axes, sent)
        return self._of_experts[size]

    def spans_hosts(self, *axes: str) -> bool:
        """Whether some group along these axes lies on several hosts."""
        return self.world_size > self._ranks_per_host and self._ranks_per_host % self.shape.span(*axes) != 0

    def transport(self, *axes: str) -> Transport:
        if self.size(*axes) == 1:
            return Alone()
        # Between hosts of several ranks, `TwoLevel` stages about as much as `PointToPoint`, or less.
        kind = Bucketed if self.device.type == "cuda" else PointToPoint if self.spans_hosts(*axes) else SharedMemory
        return _DryTransport(kind, self.size(*axes), lambda size: self.on_send(axes, size))


class _Unanimous:
    is_serving = False

    def agree(self, partners: Partners, value: int, missing: Callable[[], Sequence[int]]) -> list[int]:
        return [value] * partners.size

    def committed(self) -> AbstractContextManager[None]:
        return nullcontext()


class _DryTransport(Transport):
    """Answers for its sizes as a transport of this `kind` does."""

    def __init__(self, kind: type[Transport], size: int, on_send: Callable[[int], None]) -> None:
        super().__init__(0, size)
        self.name, self.overlaps, self._on_send = kind.name, kind.overlaps, on_send
        vars(self).update(gather_staging=kind.gather_staging, reduce_staging=kind.reduce_staging)

    def all_gather(self, items: Sequence[Gather]) -> Work:
        return self._send(sum(item.chunk * item.whole.itemsize for item in items) * (self.size - 1))

    def reduce_scatter(self, items: Sequence[Reduce], scale: float) -> Work:
        return self._send(sum(item.chunk * item.dtype.itemsize for item in items) * (self.size - 1))

    def all_to_all(self, sent: Messages, received: Messages) -> Work:
        return self._send(sum(sent.lengths[1:]))

    def all_reduce(self, tensor: torch.Tensor, op: ReduceOp = "sum") -> None:
        self._send(2 * tensor.nbytes * (self.size - 1) // self.size)

    def broadcast(self, tensor: torch.Tensor, source: int) -> None:
        self._send(tensor.nbytes)

    def _send(self, size: int) -> Work:
        self._on_send(size)
        return Work()
