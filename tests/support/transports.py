"""Puts a worker on one of the transports under test."""

import gc
import os

import torch.distributed as dist

from shardwise.comm import mesh as mesh_module
from shardwise.comm.transports.base import Transport, Work, as_bytes
from shardwise.comm.transports.process_group import Packed

jobs = {}  # by transport, or by the letters of simulated hosts


class Deferred(Transport):
    """As lazy as the contract allows: a missing `wait` reads NaN, and an input reused too early is sent changed."""

    name = "deferred"
    overlaps = True

    def __init__(self, inner):
        super().__init__(inner.rank, inner.size)
        self.inner = inner

    def all_gather(self, items):
        for shard, whole, chunk in items:
            flat, width = as_bytes(whole), chunk * whole.itemsize
            own = flat[self.rank * width : (self.rank + 1) * width]
            flat[: self.rank * width].fill_(255)
            flat[(self.rank + 1) * width :].fill_(255)
            if own.data_ptr() != shard.data_ptr():
                own.fill_(255)
        return Work(lambda: self.inner.all_gather(items).wait())

    def reduce_scatter(self, items, scale):
        before = [item.shard.clone() for item in items]
        for item in items:
            as_bytes(item.shard).fill_(255)

        def finish():
            for item, values in zip(items, before, strict=True):
                if item.accumulate:
                    item.shard.copy_(values)
            self.inner.reduce_scatter(items, scale).wait()

        return Work(finish)

    def all_reduce(self, tensor, op="sum"):
        self.inner.all_reduce(tensor, op)

    def broadcast(self, tensor, source):
        self.inner.broadcast(tensor, source)


def drop_gloo_groups():
    """Each has a thread that polls for ever. The jobs go with them, and are made again when a test asks."""
    if groups := [group for group in dist.distributed_c10d._world.pg_map if group is not dist.group.WORLD]:
        dist.barrier()
        jobs.clear()
        mesh_module._job = None
        while groups:
            dist.destroy_process_group(groups.pop())
        gc.collect()


def use_transport(name):
    os.environ["SHARDWISE_TRANSPORT"] = "torch" if name in ("gloo", "packed") else "auto"
    mesh_module._job = jobs.get(name)
    mesh = mesh_module.get_mesh()
    if name in jobs:
        return
    jobs[name] = mesh_module._job
    if name in ("deferred", "packed"):
        job = mesh_module._job
        _wrap(mesh, name)
        job.meshes = _Wrapping(name, job.meshes)


class _Wrapping(dict):
    """A job's meshes, each wrapped as it is made. Every one costs gloo groups, so none is made ahead."""

    def __init__(self, name, meshes):
        super().__init__(meshes)
        self.name = name

    def __setitem__(self, tensor_size, mesh):
        _wrap(mesh, self.name)
        super().__setitem__(tensor_size, mesh)


def _wrap(mesh, name):
    if name == "deferred":
        mesh.data = Deferred(mesh.data)
    if name == "packed" and mesh.data_size > 1:
        mesh.data = Packed(mesh.data._group, mesh.data._peers, mesh.device)
    if name == "packed" and mesh.tensor_size > 1:
        mesh.tensor = Packed(mesh.tensor._group, mesh.tensor._peers, mesh.device)
