"""Puts a worker on one of the transports under test."""

import functools
import gc
import os
from contextlib import nullcontext
from types import SimpleNamespace

import torch.distributed as dist

from shardwise.comm import mesh as mesh_module
from shardwise.comm.transports.base import Transport, Work, as_bytes
from shardwise.comm.transports.process_group import Bucketed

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

    def all_to_all(self, sent, received):
        received.data.fill_(255)
        return Work(lambda: self.inner.all_to_all(sent, received).wait())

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
    mesh_module._Job, mesh_module._job = functools.partial(Job, name), jobs.get(name)
    mesh_module.get_mesh()
    jobs[name] = mesh_module._job


class Job(mesh_module._Job):
    """Wraps the transport of every axis, and of any set of axes, as it is made."""

    def __init__(self, name, *arguments):
        self.name, self.wrapped = name, {}
        super().__init__(*arguments)

    def connect(self, groups, on_host=False):
        inner = super().connect(groups, on_host)
        if on_host or self.name not in ("deferred", "packed"):
            return inner
        if self.name == "deferred":
            return self.wrapped.setdefault(groups, Deferred(inner))
        if groups not in self.wrapped and self.size == 1:  # one GPU is a world of one, in which NCCL would never run
            self.wrapped[groups] = Bucketed(dist.group.WORLD, SimpleNamespace(watching=nullcontext), self.device)
        if groups not in self.wrapped:
            self.wrapped[groups] = inner if inner.size == 1 else Bucketed(inner._group, self.peers, self.device)
        return self.wrapped[groups]
