"""Real processes that are killed in a save, or exit while one runs in the background."""

import errno
import itertools
import os
import shutil
import signal
import sys
import time

import pytest
import torch.distributed as dist

from shardwise import CheckpointError, ShardwiseError
from tests.checkpoint.support import MLP, listing, state_of, trained
from tests.support.ranks import join_world, started
from tests.support.training import assert_identical

FILE_OPERATIONS = ("mkdir", "pwrite", "fsync", "replace", "unlink", "rmdir")


def die_at(count, operations=FILE_OPERATIONS):
    """This process kills itself just before that file operation."""
    counter = itertools.count()

    def counting(real):
        def operation(*args, **kwargs):
            if next(counter) == count:
                os.kill(os.getpid(), signal.SIGKILL)
            return real(*args, **kwargs)

        return operation

    for name in operations:
        setattr(os, name, counting(getattr(os, name)))


def run_processes(world, function, *args):
    with started(function, [(rank, world, *args) for rank in range(world)]) as ranks:
        for process in ranks:
            process.join()
        return [process.exitcode for process in ranks]


def kill_at_every_point(rank, world, folder, tag):
    """One fork for each point, until a save gets through."""
    engine = trained(steps=1)
    engine.save_checkpoint(folder / "start", "step1")
    MLP.step(engine, 1)
    for point in itertools.count():
        shutil.copytree(folder / "start", folder / str(point))
        if (child := os.fork()) == 0:
            die_at(point)
            engine.save_checkpoint(folder / str(point), tag, keep_last=1)
            os._exit(0)
        if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
            sys.exit(status)


@pytest.mark.parametrize("tag", ["step1", "step2"])
def test_killed_at_any_point_a_save_is_all_or_nothing(tag, tmp_path):
    assert run_processes(1, kill_at_every_point, tmp_path, tag) == [0]
    expected = {steps: state_of(trained(steps=steps)) for steps in (1, 2)}
    engine, outcomes = MLP.engine(2), []
    for point in range(len(os.listdir(tmp_path)) - 1):
        folder = tmp_path / str(point)
        published = b'"global_steps":2' in b"".join(path.read_bytes() for path in folder.glob("*/manifest.json"))
        steps = 2 if published else 1
        outcomes.append(steps)
        engine.load_checkpoint(folder)
        assert_identical(state_of(engine), expected[steps])
        if tag == "step2" and not published:
            with pytest.raises(CheckpointError, match=r"did not finish|no checkpoint at"):
                engine.load_checkpoint(folder, tag)

        engine.save_checkpoint(folder, "aside", save_latest=False)  # cleans up, and must not lose what is latest
        assert (folder / "latest").read_text() == (tag if published else "step1")
        tags = [path for path in folder.iterdir() if path.name != "latest"]
        assert [[name[:5] for name in listing(path)] for path in tags] == [["manif", "rank-"]] * len(tags)
    assert outcomes == sorted(outcomes)
    assert outcomes.count(1) > 20
    assert outcomes.count(2) > 4


def kill_one_rank(rank, world, folder, victim, point, asynchronous):
    join_world(rank, world, folder)
    engine = trained(3, steps=1)
    engine.save_checkpoint(folder / "run", "tag")
    MLP.step(engine, 1)
    if rank == victim:
        die_at(*point)
    try:
        engine.save_checkpoint(folder / "run", "tag", asynchronous=asynchronous)
        engine.wait_for_checkpoint()
    except ShardwiseError as error:
        (folder / "error").write_text(str(error))
        os._exit(1)


@pytest.mark.parametrize(
    ("victim", "point", "asynchronous", "steps"),
    [
        (1, (7, ["pwrite"]), False, 1),
        (1, (0, ["fsync"]), True, 1),
        (0, (0, ["replace"]), True, 1),
        (0, (1, ["replace"]), False, 2),
    ],
)
def test_killed_while_saving_on_two_ranks(victim, point, asynchronous, steps, tmp_path):
    statuses = run_processes(2, kill_one_rank, tmp_path, victim, point, asynchronous)
    assert (statuses[victim], statuses[1 - victim]) == (-signal.SIGKILL, 1)
    assert f"rank {victim} exited or was killed" in (tmp_path / "error").read_text()
    engine = MLP.engine(2)
    engine.load_checkpoint(tmp_path / "run")
    assert engine.global_steps == steps


def exit_while_saving(rank, world, folder, fails):
    join_world(rank, world, folder)
    engine, fsync = trained(), os.fsync
    sys.stderr = (folder / f"{rank}.log").open("w")

    def slow_fsync(descriptor):
        time.sleep(0.5 if rank == 1 else 0)
        if fails and rank == 1:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    os.fsync = slow_fsync
    engine.save_checkpoint(folder / "run", asynchronous=True)
    dist.destroy_process_group()


def test_a_normal_exit_waits_for_the_save(tmp_path):
    assert run_processes(2, exit_while_saving, tmp_path, False) == [0, 0]
    assert MLP.engine(1).load_checkpoint(tmp_path / "run")[0] == str(tmp_path / "run" / "global_step2")


def test_a_failure_that_no_call_raised_is_the_exit_status(tmp_path):
    assert run_processes(2, exit_while_saving, tmp_path, True) == [1, 1]
    assert "No space left on device" in (tmp_path / "0.log").read_text().splitlines()[-1]
    assert listing(tmp_path / "run") == []
