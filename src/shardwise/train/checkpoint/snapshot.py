"""The copy of the state that a save in the background writes, so that training can go on meanwhile."""

import functools
import threading
from collections.abc import Callable, Collection, Mapping

import psutil
import torch
from torch import Tensor

from shardwise.comm import Mesh
from shardwise.comm.buffers import Spec, carve, packed_size
from shardwise.train.offload.host import SideStream, host_zeros

_GROWTH = 1 << 20  # room for a client_state that grows
_USABLE = 0.9  # of the host's available memory


class _Room:
    """Host memory that is kept between saves, since fresh pages cost more than the copy."""

    def __init__(self, device: torch.device) -> None:
        self._pin_for, self._memory = device if device.type == "cuda" else None, torch.empty(0, dtype=torch.uint8)
        self._specs: list[Spec] = []
        self._copies: list[Tensor] = []

    def lacks(self, tensors: Mapping[str, Tensor]) -> int:
        return max(0, packed_size(_specs_of(tensors)) - len(self._memory))

    def lay_out(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if (specs := _specs_of(tensors)) != self._specs:
            if len(self._memory) < (size := packed_size(specs)):
                self._memory, self._specs, self._copies = self._memory.new_empty(0), [], []  # before the next is made
                self._memory = host_zeros(size + _GROWTH, self._pin_for)
            self._specs, self._copies = specs, carve(self._memory, specs)
        return dict(zip(tensors, self._copies, strict=True))


class HostSnapshot:
    """What a script can write is copied at once. The rest is copied by the save's thread, and the engine waits for
    that before it next writes there, which is usually a forward and a backward pass later.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self.release()

    def release(self) -> None:
        self._now, self._later = _Room(self._mesh.device), _Room(self._mesh.device)

    def fits(self, tensors: Mapping[str, Tensor], private: Collection[str]) -> bool:
        """Collective. Whether every host has the room."""
        now, later = _parted(tensors, private)
        own = [self._mesh.first_on_host, self._now.lacks(now) + self._later.lacks(later)]
        needed = sum(size for host, size in self._mesh.share(own) if host == own[0])
        return not self._mesh.on_any_rank([needed > _USABLE * psutil.virtual_memory().available])[0]

    def take(
        self, tensors: Mapping[str, Tensor], private: Collection[str], copied: threading.Event
    ) -> Callable[[], dict[str, Tensor]]:
        """Returns a function that finishes the copy on any thread, sets `copied`, and gives all the tensors."""
        (now, later), device = _parted(tensors, private), self._mesh.device
        copies = self._now.lay_out(now)
        SideStream(device).prepare([(copies[name], tensor) for name, tensor in now.items()])()
        return functools.partial(_finish, self._later, later, copies, device, copied)


def _finish(
    room: _Room, tensors: Mapping[str, Tensor], done: dict[str, Tensor], device: torch.device, copied: threading.Event
) -> dict[str, Tensor]:
    try:
        copies = room.lay_out(tensors)
        SideStream(device).prepare([(copies[name], tensor) for name, tensor in tensors.items()])()
        return done | copies
    finally:
        copied.set()


def _parted(tensors: Mapping[str, Tensor], private: Collection[str]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    later = {name: tensor for name, tensor in tensors.items() if name in private}
    return {name: tensor for name, tensor in tensors.items() if name not in later}, later


def _specs_of(tensors: Mapping[str, Tensor]) -> list[Spec]:
    return [(tensor.shape, tensor.dtype) for tensor in tensors.values()]
