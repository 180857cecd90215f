"""The ranks of a job as a grid with named axes, and the groups that follow from them.

The axes `replica` and `shard` split the batch. The ranks along `sequence` and `tensor` get the same batch, and are
adjacent. Experts lie on a second mesh over the same ranks, which has the axis `expert`.
"""

from __future__ import annotations

import functools
import itertools
import math
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from shardwise.comm.group import Group
from shardwise.comm.lockstep import Lockstep
from shardwise.comm.partners import Partners
from shardwise.comm.peers import Peers
from shardwise.comm.replicas import Replicas
from shardwise.comm.transports.base import Alone, ReduceOp, Transport
from shardwise.comm.transports.connecting import connect
from shardwise.comm.world import choose_device, init_distributed, timeout_seconds
from shardwise.config.launchers import launcher_number
from shardwise.errors import ConfigError
from shardwise.layout import DATA, REPLICA, SHARD, SHARDING, TENSOR, Axes, MeshShape
from shardwise.torch_internals import default_store

_HOST = torch.device("cpu")
_job_numbers = itertools.count()


@dataclass(frozen=True, eq=False)
class ParamGroups:
    """The ranks over which a parameter is sharded, and those over which its gradient is summed.

    The sum goes over `shards`, by a reduce-scatter, and then over `replicas`, which hold the same shard.
    """

    shards: Transport
    replicas: Replicas
    summed_over: int  # the ranks whose tokens it is of; an expert's gradient is of a whole group's to begin with


class _Job:
    """What all meshes over one default process group share. Its groups are its own, apart from the user's."""

    def __init__(self, group: Any, use_shared_memory: bool) -> None:
        self.group, self.use_shared_memory = group, use_shared_memory
        self.rank: int = 0 if group is None else group.rank()
        self.size: int = 1 if group is None else group.size()
        self.device, self.peers = choose_device(), None
        self._meshes: dict[tuple[MeshShape, int], Mesh] = {}
        self._transports: dict[tuple[Any, bool], Transport] = {}
        self._partners: dict[int, Partners] = {}
        if self.size > 1:
            store = dist.PrefixStore(f"shardwise/{next(_job_numbers)}", default_store())
            self.peers = Peers(store, self.rank, self.size, timeout_seconds())
        self.host = self._adjacent(self.size)
        self.lockstep = Lockstep(self.host, self.peers)

    def mesh(self, shard: int | None, sizes: dict[str, int]) -> Mesh:
        partners = math.prod(sizes.values())
        data = self.size // max(1, partners)
        shard = data if shard is None else shard
        described = " x ".join(f"{name}-parallel size {size}" for name, size in sizes.items() if size != 1)
        if shard != data or not self.lockstep.has_partners(partners):
            with self.lockstep.together(f"a set-up with {described or 'no split'} and shard groups of {shard}"):
                if min(sizes.values(), default=1) < 1 or self.size % partners:
                    raise ConfigError(
                        f"{described.capitalize()} does not divide {self.size} rank(s). Use a divisor, or start more "
                        "ranks with torchrun."
                    )
                if shard < 1 or data % shard:
                    raise ConfigError(f"Groups of {shard} do not divide {data} data rank(s). Use a divisor.")
        mesh = self.mesh_of(MeshShape.of(**{REPLICA: data // shard, SHARD: shard}, **sizes), partners)
        if shard != data:
            self.lockstep.set_neighbours(self._adjacent(shard * partners))
        return mesh

    def mesh_of(self, shape: MeshShape, partners: int) -> Mesh:
        agreeing = self.partners(partners)
        if (shape, partners) not in self._meshes:
            self._meshes[shape, partners] = Mesh(self, shape, agreeing)
        return self._meshes[shape, partners]

    def partners(self, size: int) -> Partners:
        """Collective, unless the lockstep has groups of this size."""
        if is_new := not self.lockstep.has_partners(size):
            with self.lockstep.together(f"a set-up with groups of {size}"):
                # A rank in two groups that only overlap could wait in one for a rank that waits for it in the other.
                if others := self.lockstep.drop_partners(lambda other: max(size, other) % min(size, other) != 0):
                    raise ConfigError(
                        f"A model that is split over groups of {others[0]} still exists, and one of {size} cannot "
                        "run beside it: of two sizes in a job, one must divide the other. Choose such a size, or first "
                        "delete the earlier engine, its model, its optimizer and its outputs on every rank."
                    )
        if size not in self._partners:
            self._partners[size] = Partners(self._adjacent(size), self.lockstep, self.peers)
        if is_new:
            self.lockstep.add_partners(self._partners[size])
        return self._partners[size]

    def connect(self, groups: Sequence[tuple[int, ...]], on_host: bool = False) -> Transport:
        """Collective the first time. A transport for the one of `groups` that holds this rank."""
        if self.peers is None or len(groups[0]) == 1:
            return Alone()
        if (key := (groups, on_host)) not in self._transports:
            device = _HOST if on_host else self.device
            self._transports[key] = connect(groups, device, self.peers, self.use_shared_memory)
        return self._transports[key]

    def _adjacent(self, size: int) -> Transport:
        return self.connect(MeshShape.of(outer=self.size // size, inner=size).groups("inner"), on_host=True)


class Mesh:
    """The collectives here are over all ranks, and check that every rank makes the same call.

    A `group` checks that too. The caller of a bare `transport` must first settle it through `lockstep`. Either is
    collective the first time that it is asked for over several axes.
    """

    def __init__(self, job: _Job, shape: MeshShape, partners: Partners) -> None:
        self._job, self.shape, self.lockstep = job, shape, job.lockstep
        self.rank, self.world_size, self.device = job.rank, job.size, job.device
        self.local_rank = launcher_number("LOCAL_RANK", job.device.index or 0)
        self.data_rank, self.data_size = self.index(*DATA), self.size(*DATA)
        self.partners = partners
        self.peers = job.peers  # its store serves threads, which the collectives do not
        self.first_on_host = 0 if self.peers is None else self.peers.host_of(job.rank)
        self._transports: dict[Axes, Transport] = {}
        self.everyone = self.transport(*shape.other())
        for axis in shape.other():
            self.transport(axis)

    def size(self, *axes: str) -> int:
        return self.shape.size(*axes)

    def index(self, *axes: str) -> int:
        return self.shape.index(self.rank, *axes)

    def transport(self, *axes: str) -> Transport:
        if axes not in self._transports:
            self._transports[axes] = self._job.connect(self.shape.groups(*axes))
        return self._transports[axes]

    def group(self, *axes: str) -> Group:
        """Its user keeps it, and so tells the lockstep that the group is in use. A mesh lasts as long as the job."""
        span = self.shape.span(*axes)
        partners = self.partners if span <= self.partners.size else self._job.partners(span)
        groups = [ranks for ranks in self.shape.groups(*axes) if ranks[0] < partners.size]
        return Group(self.transport(*axes), partners, groups)

    @functools.cached_property
    def param_groups(self) -> ParamGroups:
        replicas = Replicas(self.transport(REPLICA), self.device)
        return ParamGroups(self.transport(*SHARDING), replicas, self.world_size // self.size(TENSOR))

    def of_experts(self, size: int) -> Mesh:
        """Collective. Its partners are whole groups of this mesh's, or those groups themselves."""
        if size == 1:
            return self
        return self._job.mesh_of(self.shape.with_experts(size), math.lcm(self.partners.size, size * self.size(TENSOR)))

    def barrier(self, label: str) -> None:
        self.lockstep.barrier(label)

    def together(self, label: str) -> AbstractContextManager[None]:
        """An exception that any rank raises in this block is raised on all of them, as a `ShardwiseError`."""
        return self.lockstep.together(label)

    def share(self, value: Any) -> list[Any]:
        """Every rank's JSON value, in rank order."""
        self.barrier("share")
        return self.lockstep.share(value)

    def all_reduce(self, tensor: torch.Tensor, op: ReduceOp = "sum") -> torch.Tensor:
        self.barrier(f"all_reduce ({op} of {tensor.numel()} {tensor.dtype})")
        moved = tensor.detach().to(self.device).contiguous()
        self.everyone.all_reduce(moved, op)
        tensor.detach().copy_(moved)
        return tensor

    def on_any_rank(self, flags: Sequence[bool]) -> list[bool]:
        """For each flag, whether any rank has set it. It does not wait for the device."""
        self.barrier(f"comparing {len(flags)} flags")
        merged = torch.tensor(flags, dtype=torch.uint8, device=_HOST)
        self._job.host.all_reduce(merged, "max")
        return merged.bool().tolist()

    def broadcast(self, tensor: torch.Tensor, source: int, label: str) -> None:
        """Overwrites a contiguous tensor on `device` with rank `source`'s."""
        self.barrier(f"{label} (a broadcast of {tensor.nbytes} bytes from rank {source})")
        self.everyone.broadcast(tensor, source)


_job: _Job | None = None


def get_mesh(shard: int | None = None, **sizes: int) -> Mesh:
    """The mesh over the default process group, with these axes after `replica` and `shard`.

    What `sizes` leave of the ranks split the batch, and `shard` of those, by default all, hold one copy of the state.
    Collective the first time, with new sizes, and with several replicas.
    """
    global _job
    init_distributed()
    group = dist.group.WORLD if dist.is_initialized() else None
    transport = os.environ.get("SHARDWISE_TRANSPORT") or "auto"
    if transport not in ("auto", "torch"):
        raise ConfigError(f"SHARDWISE_TRANSPORT is {transport!r}. Use auto, or torch to switch shared memory off.")
    if _job is None or _job.group is not group or _job.use_shared_memory != (transport == "auto"):
        _job = _Job(group, transport == "auto")
    return _job.mesh(shard, sizes)
