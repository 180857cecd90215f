"""The ranks of a job as a grid with named axes, and the transport along each axis."""

from __future__ import annotations

import copy
import itertools
import os
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist

from shardwise.comm.group import Group
from shardwise.comm.lockstep import Lockstep
from shardwise.comm.peers import Peers
from shardwise.comm.replicas import ReplicaAxis
from shardwise.comm.transports.base import Alone, ReduceOp, Transport
from shardwise.comm.transports.connecting import connect
from shardwise.comm.world import choose_device, init_distributed, timeout_seconds
from shardwise.config.launchers import launcher_number
from shardwise.errors import ConfigError
from shardwise.layout import Coord

_HOST = torch.device("cpu")
_job_numbers = itertools.count()


def check_tensor_size(tensor_size: int, ranks: int) -> None:
    if tensor_size < 1 or ranks % tensor_size:
        raise ConfigError(
            f"Tensor-parallel size {tensor_size} does not divide {ranks} rank(s). Use a divisor, or start more ranks "
            "with torchrun."
        )


class _Job:
    """What all meshes over one default process group share. Its groups are its own, apart from the user's."""

    def __init__(self, group: Any, use_shared_memory: bool) -> None:
        self.group, self.use_shared_memory = group, use_shared_memory
        self.rank: int = 0 if group is None else group.rank()
        self.size: int = 1 if group is None else group.size()
        self.device = choose_device()
        self.meshes: dict[int, Mesh] = {}
        self._hybrids: dict[tuple[int, int], tuple[Mesh, Transport]] = {}
        if self.size > 1:
            store = dist.PrefixStore(f"shardwise/{next(_job_numbers)}", dist.distributed_c10d._get_default_store())
            self._peers = Peers(store, self.rank, self.size, timeout_seconds())
        self.host = self.connect([range(self.size)], _HOST)
        self.lockstep = Lockstep(self.host, self._peers if self.size > 1 else None)
        self.everyone = self.connect([range(self.size)], self.device)

    def mesh(self, tensor_size: int) -> Mesh:
        regroup = tensor_size != 1 and not self.lockstep.has_partners(tensor_size)
        if regroup:
            with self.lockstep.together(label := f"a set-up with tensor-parallel size {tensor_size}"):
                check_tensor_size(tensor_size, self.size)
            with self.lockstep.together(label):
                self._make_room(tensor_size)
        if tensor_size not in self.meshes:
            self.meshes[tensor_size] = Mesh(self, tensor_size)
        if regroup:
            self.lockstep.add_partners(self.meshes[tensor_size].partners)
        return self.meshes[tensor_size]

    def _make_room(self, size: int) -> None:
        """A rank in two groups that only overlap could wait in one for a rank that waits for it in the other."""
        if others := self.lockstep.drop_partners(lambda other: max(size, other) % min(size, other) != 0):
            raise ConfigError(
                f"A model with tensor-parallel size {others[0]} still exists, and one of size {size} cannot run beside "
                "it: of two sizes in a job, one must divide the other. Choose such a size, or first delete the earlier "
                "engine, its model, its optimizer and its outputs on every rank."
            )

    def hybrid(self, plain: Mesh, shard_size: int) -> Mesh:
        with self.lockstep.together(f"a set-up with shard groups of {shard_size}"):
            if shard_size < 1 or plain.data_size % shard_size:
                raise ConfigError(
                    f"Groups of {shard_size} do not divide {plain.data_size} data rank(s). Use a divisor."
                )
        step, span = plain.tensor_size, plain.tensor_size * shard_size
        if (step, shard_size) not in self._hybrids:
            mesh, blocks = copy.copy(plain), [range(first, first + span) for first in range(0, self.size, span)]
            mesh.shard_size, mesh.neighbours = shard_size, span
            mesh.data = self.connect([block[first::step] for block in blocks for first in range(step)], self.device)
            across = self.connect([range(first, self.size, span) for first in range(span)], self.device)
            mesh.replicas = ReplicaAxis(across, self.device)
            self._hybrids[step, shard_size] = mesh, self.connect(blocks, _HOST)
        mesh, neighbours = self._hybrids[step, shard_size]
        self.lockstep.set_neighbours(neighbours)
        return mesh

    def connect(self, groups: Sequence[range], device: torch.device) -> Transport:
        """Collective. A transport for the one of `groups` that holds this rank."""
        return Alone() if len(groups[0]) == 1 else connect(groups, device, self._peers, self.use_shared_memory)


class Mesh:
    """`data_size` x `tensor_size` ranks. The ranks of a tensor-parallel group are adjacent.

    The methods here are collective over all ranks, and check that every rank makes the same call. A caller of the
    `data` transport must first settle that through `lockstep`; `group`, the tensor axis, does so itself.

    `data` joins the `shard_size` data ranks that hold one copy of the state. Under hybrid sharding those are not all of
    them, so its sums are partial until `sum_replicas`.
    """

    def __init__(self, job: _Job, tensor_size: int) -> None:
        self.rank, self.world_size, self.device = job.rank, job.size, job.device
        self.local_rank = launcher_number("LOCAL_RANK", job.device.index or 0)
        self.data_size, self.tensor_size = job.size // tensor_size, tensor_size
        self.shard_size, self.replicas = self.data_size, ReplicaAxis(Alone(), job.device)
        self.neighbours: int | None = None  # under hybrid sharding, the adjacent ranks that hold one copy of the state
        self._host = job.host
        self.coord = Coord(*divmod(job.rank, tensor_size))
        self.lockstep, self.everyone = job.lockstep, job.everyone
        self.peers = job._peers if job.size > 1 else None  # its store serves threads, which the collectives do not
        self.first_on_host = 0 if self.peers is None else self.peers.host_of(job.rank)
        data_groups = [range(first, job.size, tensor_size) for first in range(tensor_size)]
        tensor_groups = [range(first, first + tensor_size) for first in range(0, job.size, tensor_size)]
        self.data = job.everyone if tensor_size == 1 else job.connect(data_groups, job.device)
        self.tensor = job.connect(tensor_groups, job.device)
        self.partners = job.connect(tensor_groups, _HOST)  # the tensor axis on the host

    @property
    def group(self) -> Group:
        """Its user keeps it, and so tells the lockstep that the group is in use. A mesh lasts as long as the job."""
        group = Group(self.tensor, self.partners, self.lockstep)
        self.lockstep.add_user(self.partners, group)
        return group

    def sync(self, label: str) -> None:
        self.lockstep.meet(label)

    def together(self, label: str) -> AbstractContextManager[None]:
        """An exception that any rank raises in this block is raised on all of them, as a `ShardwiseError`."""
        return self.lockstep.together(label)

    def share(self, value: Any) -> list[Any]:
        """Every rank's JSON value, in rank order."""
        self.sync("share")
        return self.lockstep.share(value)

    def all_reduce(self, tensor: torch.Tensor, op: ReduceOp = "sum") -> torch.Tensor:
        self.sync(f"all_reduce ({op} of {tensor.numel()} {tensor.dtype})")
        moved = tensor.detach().to(self.device).contiguous()
        self.everyone.all_reduce(moved, op)
        tensor.detach().copy_(moved)
        return tensor

    def on_any_rank(self, flags: Sequence[bool]) -> list[bool]:
        """For each flag, whether any rank has set it. It does not wait for the device."""
        self.sync(f"comparing {len(flags)} flags")
        merged = torch.tensor(flags, dtype=torch.uint8, device=_HOST)
        self._host.all_reduce(merged, "max")
        return merged.bool().tolist()

    def sum_replicas(self, shards: Iterable[torch.Tensor]) -> None:
        """Adds up, in place, what `data.reduce_scatter` gave each group. It does nothing without hybrid sharding."""
        if self.replicas.size > 1:
            self.sync("summing the replicas")
            with self.lockstep.committed():
                self.replicas.add_up(shards)

    def broadcast(self, tensor: torch.Tensor, source: int, label: str) -> None:
        """Overwrites a contiguous tensor on `device` with rank `source`'s."""
        self.sync(f"{label} (a broadcast of {tensor.nbytes} bytes from rank {source})")
        self.everyone.broadcast(tensor, source)


_job: _Job | None = None


def get_mesh(tensor_size: int = 1, shard_size: int | None = None) -> Mesh:
    """The mesh over the default process group.

    Collective the first time, with a new size of the split, and with a `shard_size` below the data ranks' number.
    """
    global _job
    init_distributed()
    group = dist.group.WORLD if dist.is_initialized() else None
    transport = os.environ.get("SHARDWISE_TRANSPORT") or "auto"
    if transport not in ("auto", "torch"):
        raise ConfigError(f"SHARDWISE_TRANSPORT is {transport!r}. Use auto, or torch to switch shared memory off.")
    if _job is None or _job.group is not group or _job.use_shared_memory != (transport == "auto"):
        _job = _Job(group, transport == "auto")
    mesh = _job.mesh(tensor_size)
    return mesh if shard_size is None or shard_size == mesh.data_size else _job.hybrid(mesh, shard_size)
