"""Tags, `latest`, pruning, saves in the background, and saves that are refused or fail."""

import errno
import os
import shutil
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch

from shardwise import CheckpointError, ConfigError, UsageError
from shardwise.checkpoint.opening import open_checkpoint
from shardwise.storage import SafetensorsReader
from tests.checkpoint.support import MLP, damage_tensor, listing, logged, rank_file, state_of, trained
from tests.support.ranks import run_ranks
from tests.support.training import assert_identical


def loaded_state(folder, tag=None):
    engine = MLP.engine(1)
    engine.load_checkpoint(folder, tag)
    return state_of(engine)


def save_with_client_state(folder, stage):
    engine = trained(stage)
    shared = {"table": torch.arange(1000.0), 3: (1, 2)}
    engine.save_checkpoint(folder, "shared", shared)
    engine.save_checkpoint(folder, "own", {"rank": engine.global_rank})
    assert_identical(engine.load_checkpoint(folder, "shared")[1], shared)
    return engine.load_checkpoint(folder)[1]


@pytest.mark.parametrize("stage", [0, 3])
def test_what_ranks_share_is_written_once_and_what_is_their_own_comes_back(stage, tmp_path):
    assert run_ranks(2, save_with_client_state, tmp_path, stage) == [{"rank": 0}, {"rank": 1}]
    assert trained().load_checkpoint(tmp_path)[1] == {"rank": 0}
    with SafetensorsReader(rank_file(tmp_path / "shared", 1)) as file:
        assert file.specs["weight/layers.0.weight@7,0"].shape == (6, 7)
        assert 4000 not in {spec.nbytes for spec in file.specs.values()}


def test_an_edit_of_the_weights_is_saved(tmp_path):
    for stage in (2, 3):
        engine = replace(MLP, config={"bf16": {"enabled": True}}).engine(stage)
        with torch.no_grad():
            engine.layers[2].bias.fill_(3)
        engine.save_checkpoint(tmp_path, stage)
        assert loaded_state(tmp_path)["weights"]["layers.2.bias"].tolist() == [3, 3, 3]


def test_replacing_a_tag_removes_our_old_files_and_no_others(tmp_path):
    run_ranks(2, save_with_client_state, tmp_path, 1)
    (tmp_path / "own").rename(tmp_path / "6")
    shutil.rmtree(tmp_path / "shared")
    for name in ("notes.txt", "rank-00000.safetensors"):
        (tmp_path / "6" / name).write_text("the user's")
    engine = trained(steps=3)
    engine.save_checkpoint(tmp_path, 6, overwrite=True)
    assert len(listing(tmp_path / "6")) == 4
    assert_identical(loaded_state(tmp_path), state_of(engine))
    engine.save_checkpoint(tmp_path, 7, keep_last=1)
    assert [name for name in listing(tmp_path) if not name.startswith("7")] == [
        "6",
        "6/notes.txt",
        "6/rank-00000.safetensors",
        "latest",
    ]


def test_keep_last_goes_by_the_order_of_saving_and_spares_what_is_not_latest(tmp_path):
    engine = trained()
    engine.save_checkpoint(tmp_path, 8, save_latest=False)
    with logged() as warnings:
        assert engine.load_checkpoint(tmp_path) == (None, None)
    assert "save_latest=False. Give one's tag: 8" in warnings[0]
    for number in 4, 3, 2, 1:
        with mock.patch("time.time_ns", return_value=number * 10**12):
            engine.save_checkpoint(tmp_path, number, keep_last=2)
    assert set(os.listdir(tmp_path)) == {*"128", "latest"}
    engine.save_checkpoint(tmp_path, 9, save_latest=False, keep_last=1)
    assert set(os.listdir(tmp_path)) == {*"129", "latest"}
    assert (tmp_path / "latest").read_text() == "1"


def test_keep_last_spares_a_folder_that_was_copied_or_renamed(tmp_path):
    engine = MLP.engine(1)
    for tag in "12":
        engine.save_checkpoint(tmp_path, tag)
    (tmp_path / "1").rename(tmp_path / "8")
    shutil.copytree(tmp_path / "2", tmp_path / "9")
    for tag, keep_last, left in [("3", 2, "2389"), ("4", 1, "489")]:
        engine.save_checkpoint(tmp_path, tag, keep_last=keep_last)
        assert set(os.listdir(tmp_path)) == {*left, "latest"}


@pytest.mark.parametrize("damaged", [False, True])
def test_keep_last_first_removes_what_the_run_went_back_on(damaged, tmp_path):
    engine = MLP.engine(1)
    for tag in "1234":
        engine.save_checkpoint(tmp_path, tag)
    for tag in "34" if damaged else "":
        damage_tensor(rank_file(tmp_path / tag, 0), "weight/")
    engine.load_checkpoint(tmp_path, None if damaged else "2")
    for tag, keep_last, left in [("5", 4, "1245"), ("6", 5, "12456")]:
        engine.save_checkpoint(tmp_path, tag, keep_last=keep_last, asynchronous=True)
        engine.wait_for_checkpoint()
        assert set(os.listdir(tmp_path)) == {*left, "latest"}
    (engine := MLP.engine(1)).load_checkpoint(tmp_path)  # the folder remembers, not the engine
    engine.save_checkpoint(tmp_path, "7", keep_last=4)
    assert set(os.listdir(tmp_path)) == {*"2567", "latest"}


@pytest.mark.parametrize("tag", ["good", "next"])
@pytest.mark.parametrize("renames", [False, True])
def test_a_rename_that_reports_an_error_may_have_published(renames, tag, tmp_path):
    engine, rename = trained(steps=1), os.replace
    engine.save_checkpoint(tmp_path, "good")
    saved, files = state_of(engine), listing(tmp_path)
    MLP.step(engine, 1)

    def failing(old, new):
        if renames:
            rename(old, new)
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    with mock.patch.object(os, "replace", failing), pytest.raises(CheckpointError, match="Input/output error"):
        engine.save_checkpoint(tmp_path, tag)
    assert renames or listing(tmp_path) == files
    assert_identical(loaded_state(tmp_path), state_of(engine) if renames else saved)


def test_everything_is_on_disk_before_the_rename_that_publishes_it(tmp_path, monkeypatch):
    events, fsync, rename = [], os.fsync, os.replace
    monkeypatch.setattr(os, "fsync", lambda fd: events.append(os.fstat(fd).st_ino) or fsync(fd))
    monkeypatch.setattr(os, "replace", lambda old, new: events.append(new.name) or rename(old, new))
    trained().save_checkpoint(tmp_path / "run", "tag")
    manifest, latest = events.index("manifest.json"), events.index("latest")
    assert set(events[:manifest]) == {path.stat().st_ino for path in (tmp_path, *tmp_path.rglob("*"))}
    assert (tmp_path / "run" / "tag").stat().st_ino in events[manifest:latest]
    assert (tmp_path / "run").stat().st_ino in events[latest:]


@pytest.mark.parametrize("tag", ["", "..", "../out", "a/b", "/tmp", "a\\b", "latest", ".saving-1", "a\n", 1.5, {}])
def test_a_tag_is_a_plain_name(tag, tmp_path):
    engine = MLP.engine(0)
    for call in (engine.save_checkpoint, engine.load_checkpoint):
        with pytest.raises(ConfigError, match="tag"):
            call(tmp_path / "run", tag)
    assert listing(tmp_path) == []


def refuse_saves(folder):
    engine = replace(MLP, accumulation=3).engine(1)
    second = engine.global_rank == 1
    with pytest.raises(ConfigError, match="Rank 0 saves with tag='0', and rank 1 with '1'"):
        engine.save_checkpoint(folder, engine.global_rank)
    with pytest.raises(CheckpointError, match=r"On rank 1: Cannot save client_state\['f'\]"):
        engine.save_checkpoint(folder, client_state={"f": print if second else 1})
    with pytest.raises(ConfigError, match="keep_last is 0"):
        engine.save_checkpoint(folder, keep_last=0)
    with pytest.raises(CheckpointError, match=r"Cannot write .*Not a directory"):
        engine.save_checkpoint(os.path.join(__file__, "run"))
    engine.backward(engine(**MLP.batches[0]))
    for _ in range(2):
        with pytest.raises(UsageError, match="Gradients are being accumulated"):
            engine.save_checkpoint(folder)
        engine.step()


def test_a_refused_save_raises_on_all_ranks_and_writes_nothing(tmp_path):
    run_ranks(2, refuse_saves, tmp_path)
    assert listing(tmp_path) == []


@contextmanager
def full_disk(function, after, active=True):
    real, calls = getattr(os, function), iter(range(after))

    def failing(*args):
        if active and next(calls, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(*args)

    with mock.patch.object(os, function, failing):
        yield


def fill_the_disk(folder, tag, victim, function, after):
    engine = trained(3)
    engine.save_checkpoint(folder, "good")
    saved, files = state_of(engine), listing(folder)
    MLP.step(engine, 2)
    message = f"On rank {victim}: Cannot write {folder / tag}/.*No space left on device"
    with full_disk(function, after, engine.global_rank == victim), pytest.raises(CheckpointError, match=message):
        engine.save_checkpoint(folder, tag, keep_last=1)
    assert listing(folder) == files
    assert_identical(loaded_state(folder), saved)
    engine.save_checkpoint(folder, tag)
    assert_identical(loaded_state(folder), state_of(engine))


@pytest.mark.parametrize("tag", ["good", "next"])
@pytest.mark.parametrize("where", [(1, "pwrite", 7), (0, "pwrite", 7), (1, "fsync", 0), (0, "fsync", 1)], ids=str)
def test_disk_fills_while_saving(tag, where, tmp_path):
    run_ranks(2, fill_the_disk, tmp_path, tag, *where)


@contextmanager
def held_writes():
    """No byte is written until the block sets the event."""
    go, pwrite = threading.Event(), os.pwrite
    with mock.patch.object(os, "pwrite", lambda *args: go.wait(60) and pwrite(*args)):
        yield go


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def train_while_saving(folder, stage):
    engine, client_state = trained(stage), {"seen": [1], "sum": torch.ones(99)}
    saved = state_of(engine)
    with held_writes() as go:
        engine.save_checkpoint(folder, client_state=client_state, asynchronous=True)
        client_state["seen"].append(2)
        client_state["sum"] += 1
        MLP.step(engine, 2)
        assert not (folder / "latest").exists()
        go.set()
        wait_until((folder / "latest").exists)  # with no call on the engine
    with open_checkpoint(folder) as checkpoint:
        assert_identical(checkpoint.run.client_state, {"seen": [1], "sum": torch.ones(99)})
    memory = engine.checkpointer._snapshot._now._memory
    engine.save_checkpoint(folder, asynchronous=True)
    assert engine.checkpointer._snapshot._now._memory is memory
    assert_identical(loaded_state(folder), state_of(engine))  # another engine's load waits for it too
    assert_identical(loaded_state(folder, "global_step2"), saved)


@pytest.mark.parametrize(("world", "stage", "transport"), [(1, 0, "shm"), (2, 3, "shm"), (3, 2, "gloo")])
def test_a_save_in_the_background_holds_the_state_at_its_call(world, stage, transport, tmp_path):
    run_ranks(world, train_while_saving, tmp_path, stage, transport=transport)


def accumulate_unevenly_while_saving(folder):
    engine = trained(1)
    with held_writes() as go:
        engine.save_checkpoint(folder, asynchronous=True)
        for is_last in [False] * engine.global_rank + [True]:
            engine.set_gradient_accumulation_boundary(is_last)
            engine.step()
        go.set()
        engine.wait_for_checkpoint()
    return engine.global_steps


def test_a_step_that_does_not_update_waits_for_no_rank_during_a_save(tmp_path):
    assert run_ranks(2, accumulate_unevenly_while_saving, tmp_path) == [3, 3]


NEXT_CALLS = {
    "step": lambda engine, folder: MLP.step(engine, 2),
    "save": lambda engine, folder: engine.save_checkpoint(folder),
    "load": lambda engine, folder: engine.load_checkpoint(folder),
    "wait": lambda engine, folder: engine.wait_for_checkpoint(),
    "destroy": lambda engine, folder: engine.destroy(),
}


def fail_in_background(folder, call):
    engine = trained()
    with full_disk("pwrite", 3, engine.global_rank == 1):
        engine.save_checkpoint(folder, asynchronous=True)
        wait_until(lambda: "shardwise-save" not in {thread.name for thread in threading.enumerate()})
    with pytest.raises(CheckpointError, match=r"Saving .*global_step2 failed\. On rank 1: .*No space left"):
        NEXT_CALLS[call](engine, folder)
    engine.wait_for_checkpoint()  # it is raised once
    assert listing(folder) == []


@pytest.mark.parametrize("call", NEXT_CALLS)
def test_a_failure_in_the_background_is_raised_on_all_ranks_by_the_next_call(call, tmp_path):
    run_ranks(2, fail_in_background, tmp_path, call)


def stall(folder):
    engine = trained()
    with held_writes() as go, mock.patch.dict(os.environ, SHARDWISE_TIMEOUT="0.2"):
        if engine.global_rank == 0:
            go.set()
        engine.save_checkpoint(folder, asynchronous=True)
        with pytest.raises(CheckpointError, match="SHARDWISE_TIMEOUT"):
            engine.wait_for_checkpoint()
        go.set()
        wait_until(lambda: "shardwise-save" not in {thread.name for thread in threading.enumerate()})
    assert engine.load_checkpoint(folder) == (None, None)


def test_a_disk_that_never_answers_is_a_time_out(tmp_path):
    run_ranks(2, stall, tmp_path)


def save_apart(folder):
    engine = trained()
    (folder / "1" / "tag").mkdir(parents=True, exist_ok=True)
    with pytest.raises(CheckpointError, match="Save into a folder that all ranks share"):
        engine.save_checkpoint(folder / str(engine.global_rank), "tag")


def test_a_folder_that_the_ranks_do_not_share_is_not_published(tmp_path):
    run_ranks(2, save_apart, tmp_path)
    assert listing(tmp_path / "0") == []
