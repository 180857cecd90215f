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
    """As late as the contract allows: a missing `wait` reads NaN, and an input that changes before it is an error.

    The data itself moves at once, since a rank may wait for a transfer that another has only started.
    """

    name = "deferred"
    overlaps = True

    def __init__(self, inner):
        super().__init__(inner.rank, inner.size)
        self.inner = inner

    def all_gather(self, items):
        sources, targets = [item.shard for item in items], []
        for shard, whole, chunk in items:
            flat, width = as_bytes(whole), chunk * whole.itemsize
            before, own, after = flat.tensor_split([self.rank * width, (self.rank + 1) * width])
            targets += [before, after] if own.data_ptr() == shard.data_ptr() else [flat]
        return _later(self.inner.all_gather(items), sources, targets)

    def reduce_scatter(self, items, scale):
        sources = [item.whole for item in items if item.whole is not None]
        return _later(self.inner.reduce_scatter(items, scale), sources, [item.shard for item in items])

    def all_to_all(self, sent, received):
        return _later(self.inner.all_to_all(sent, received), [sent.data], [received.data])

    def all_reduce(self, tensor, op="sum"):
        self.inner.all_reduce(tensor, op)

    def broadcast(self, tensor, source):
        self.inner.broadcast(tensor, source)


def _later(work, sources, targets):
    work.wait()
    sources, targets = ([as_bytes(each).numpy() for each in tensors] for tensors in (sources, targets))
    results = [each.copy() for each in targets]
    for each in targets:
        each.fill(255)
    given = [each.tobytes() for each in sources]

    def finish():
        assert [each.tobytes() for each in sources] == given, "an input changed before the wait"
        for target, result in zip(targets, results, strict=True):
            target[:] = result

    return Work(finish)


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
