"""Real processes that die, raise or stall. The others must say so, and leave nothing behind."""

import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist

from shardwise.kernels import native
from shardwise.layout import SHARD
from tests.parallel.support import Layout, run_on
from tests.support import models
from tests.support.ranks import join_world, run_ranks, started
from tests.support.training import Run

WORLD, VICTIM = 3, 1


def train_until(fault, rank, transport, folder):
    os.environ["SHARDWISE_TRANSPORT"] = transport
    sys.stderr = (folder / f"{rank}.log").open("w", buffering=1)
    try:
        join_world(rank, WORLD, folder)
        run = Run(models.MLP, models.batches(models.vector_batch))
        engine = run.engine(3)
        run.step(engine, 0)
        if fault == "stall":  # only now, since setting up takes as long as the machine likes
            engine.barrier()
            engine.zero.mesh.peers.timeout = 4
            for group in dist.distributed_c10d._world.pg_map:
                dist.distributed_c10d._set_pg_timeout(timedelta(seconds=4), group)
        if rank == VICTIM and fault == "raise in a collective":
            engine.zero.mesh.transport(SHARD).reduce_scatter = lambda *_: complain()
        elif rank == VICTIM:
            engine.module.layers[2].register_forward_hook(lambda *_: FAULTS[fault]())
        run.step(engine, 1)
    except Exception:
        sys.excepthook(*sys.exc_info())  # as the interpreter does for a script; multiprocessing does not
        os._exit(1)


def train_split_until_killed(rank, transport, folder):
    os.environ["SHARDWISE_TRANSPORT"] = transport
    sys.stderr = (folder / f"{rank}.log").open("w", buffering=1)
    try:
        join_world(rank, WORLD, folder)
        run = run_on(Layout(WORLD, 1, WORLD, WORLD), "mixtral")
        engine = run.engine(1)
        run.step(engine, 0)
        if rank == VICTIM:  # between the two exchanges of its experts
            engine.module.model.layers[1].mlp.experts._apply_gate = lambda _: FAULTS["kill"]()
        run.step(engine, 1)
    except Exception:
        sys.excepthook(*sys.exc_info())
        os._exit(1)


@pytest.mark.parametrize("transport", ["auto", "torch"])
def test_a_rank_that_is_killed_with_the_others_tokens_is_named(transport, tmp_path):
    with started(train_split_until_killed, [(rank, transport, tmp_path) for rank in range(WORLD)]) as processes:
        for process in processes:
            process.join(120)
        assert [process.exitcode for process in processes] == [1, -signal.SIGKILL, 1]
    assert all(MESSAGES["kill"] in (tmp_path / f"{rank}.log").read_text() for rank in (0, 2))


def complain():
    raise ValueError("bad batch")


FAULTS = {"kill": lambda: os.kill(os.getpid(), signal.SIGKILL), "raise": complain, "stall": lambda: time.sleep(600)}
MESSAGES = {
    "kill": "rank 1 exited or was killed",
    "raise": "rank 1 raised ValueError: bad batch",
    "raise in a collective": "rank 1 raised ValueError: bad batch",
    "stall": "waited 4 s for rank 1",
}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("transport", ["auto", "torch"])
@pytest.mark.parametrize("fault", MESSAGES)
def test_the_other_ranks_name_the_rank_and_the_cause(fault, transport, tmp_path):
    with started(train_until, [(fault, rank, transport, tmp_path) for rank in range(WORLD)]) as ranks:
        for rank in set(range(WORLD)) - {VICTIM}:
            ranks[rank].join(300)  # far below the time-out, unless the victim only stalls
            assert ranks[rank].exitcode == 1
            lines = (tmp_path / f"{rank}.log").read_text().strip().splitlines()
            if fault == "kill":  # which is how the system ends a rank that has run out of memory
                assert "shardwise plan" in lines.pop()
            last_line = lines[-1]
            assert "RankError" in last_line
            assert MESSAGES[fault] in last_line


def shared_mappings():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line.split(maxsplit=5)[5] for line in lines if " rw-s " in line and "shardwise" in line}


@pytest.mark.skipif(not hasattr(native.library(), "sw_all_gather"), reason="needs the native library, on Linux")
def test_the_segments_have_no_name_that_could_outlive_the_job():
    assert run_ranks(2, shared_mappings) == [{"/memfd:shardwise (deleted)"}] * 2
