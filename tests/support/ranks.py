"""Runs a function on several real ranks. The worker processes are reused, since importing torch is the slow part."""

import atexit
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from contextlib import contextmanager
from multiprocessing.connection import wait
from pathlib import Path

# "packed" is NCCL's code path, here over gloo. "deferred" moves no data until `wait`, and poisons its outputs.
TRANSPORTS = ("shm", "gloo", "packed", "deferred")

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["tests.support.preload"])
_pools = {}


class RankFailure(AssertionError):
    pass


def run_ranks(world, function, *args, transport="shm", device="cpu", timeout=300, **kwargs):
    """Calls a module-level `function(*args, **kwargs)` on `world` ranks, and returns the list of their results."""
    key = (world, device)
    if key not in _pools:
        _pools[key] = _Pool(world, device)
    try:
        return _pools[key].run(pickle.dumps((function, args, kwargs, transport)), timeout)
    except BaseException:
        _pools.pop(key).close()  # its ranks may be out of step
        raise


def rest_pools():
    """Between two files of tests."""
    from tests.support.transports import drop_gloo_groups

    for world, device in list(_pools):
        if device == "cpu":
            run_ranks(world, drop_gloo_groups)


@contextmanager
def started(function, argument_lists):
    """New processes, forked with the imports done, for a test that the reused ranks would not survive."""
    processes = [context.Process(target=function, args=arguments) for arguments in argument_lists]
    try:
        for process in processes:
            process.start()
        yield processes
    finally:
        for process in processes:
            if process.pid is not None:
                process.kill()
                process.join()


class _Pool:
    def __init__(self, world, device):
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(world):
            ours, theirs = context.Pipe()
            process = context.Process(target=_work, args=(rank, world, device, self.folder.name, theirs), daemon=True)
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def run(self, job, timeout):
        for pipe in self.pipes:
            pipe.send_bytes(job)
        results, deadline = {}, time.monotonic() + timeout
        while pending := [pipe for rank, pipe in enumerate(self.pipes) if rank not in results]:
            ready = wait(pending, max(0, deadline - time.monotonic()))
            if not ready:
                raise RankFailure(f"ranks {[self.pipes.index(pipe) for pipe in pending]} hang")
            rank = self.pipes.index(ready[0])
            try:
                succeeded, results[rank] = pickle.loads(ready[0].recv_bytes())
            except EOFError:
                raise RankFailure(f"rank {rank} died") from None
            if not succeeded:
                raise RankFailure(f"rank {rank} failed:\n{results[rank]}")
        return [results[rank] for rank in range(len(self.pipes))]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


@atexit.register
def _close_pools():
    while _pools:
        _pools.popitem()[1].close()


def join_world(rank, world, folder, device="cpu"):
    import torch
    import torch.distributed as dist

    os.environ["LOCAL_RANK"] = str(rank)
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)
    backend = "gloo" if device == "cpu" else "nccl"
    dist.init_process_group(backend, init_method=f"file://{folder}/store", rank=rank, world_size=world)


def _work(rank, world, device, folder, pipe):
    from tests.support.isolation import isolated
    from tests.support.transports import use_transport

    os.chdir(Path(__file__).parents[2])  # not the folder of the test that first needed this pool
    join_world(rank, world, folder, device)
    while True:
        try:
            job = pipe.recv_bytes()
        except EOFError:
            return
        try:
            function, args, kwargs, transport = pickle.loads(job)
            use_transport(transport)
            with isolated(seed=rank):
                reply = pickle.dumps((True, function(*args, **kwargs)))
        except BaseException:
            reply = pickle.dumps((False, traceback.format_exc()))
        pipe.send_bytes(reply)
