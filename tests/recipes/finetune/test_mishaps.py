"""Runs that go wrong, and folders that are not theirs: nothing good is lost."""

import ctypes
import json
import os
import shutil
import sys
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch

import shardwise as sw
from shardwise.checkpoint.native.publication import Publication
from shardwise.errors import CheckpointError, ConfigError, ShardwiseError
from shardwise.launch.events import Progress, ignore
from shardwise.launch.notes import warnings_as_notes
from shardwise.recipes.finetune import loop as finetune
from shardwise.recipes.finetune.settings import Saving
from shardwise.recipes.lora import LoraFlags
from tests.recipes.plan.support import plan
from tests.recipes.runs import (
    STEPS,
    board_steps,
    logged,
    make_request,
    run,
    saved_steps,
    unbroken,
    weights,
    with_flags,
)
from tests.recipes.tiny import save_tiny_model
from tests.support.ranks import run_ranks
from tests.support.turns import extra


@pytest.fixture
def asked(tmp_path):
    return replace(make_request(tmp_path, "llama", model_changes={}), steps=4, saving=Saving(every=2))


def contents(folder, pattern="*"):
    return {path: path.is_dir() or path.read_bytes() for path in folder.rglob(pattern)}


def prepared(request, ranks=1):
    return request.prepare(ranks, request.data.parent, ignore)


def failure_of(job):
    with pytest.raises(ShardwiseError) as caught:
        job(ignore)
    return str(caught.value)


@pytest.mark.parametrize(
    ("precision", "ranks", "lr", "steps"),
    [
        ("fp32", 2, 1e12, 24),
        ("bf16", 1, 1e12, 24),
        ("fp16", 1, 1e12, 24),
        ("fp32", 1, 1e12, 5),  # every step's loss is finite: the last update does the harm
        ("fp32", 1, 1e2, 9),  # and here the loss is only huge
        extra("fp16", 3, 1e12, 24),
    ],
)
def test_a_run_that_diverges_stops_and_costs_no_checkpoint_and_no_model(asked, precision, ranks, lr, steps):
    asked = with_flags(asked, precision=precision)
    first = run(asked, ranks)
    before = contents(asked.out / "checkpoints") | contents(asked.out / "model")
    job = prepared(replace(with_flags(asked, lr=lr), steps=steps), ranks)
    for message in [failure_of(job)] if ranks == 1 else run_ranks(ranks, failure_of, job):
        assert message.startswith("The run has diverged")
        assert "The checkpoint of step 4 stays" in message
    assert contents(asked.out / "checkpoints") | contents(asked.out / "model") == before
    assert len(logged(asked.out, "step")) <= 9
    mended = run(replace(asked, steps=6), ranks)
    assert (mended["resumed_from"], mended["losses"][:4]) == (4, first["losses"])
    assert mended["losses"][-1] < first["losses"][0]


def test_one_batch_with_no_finite_loss_is_only_skipped(asked):
    def train_step(engine, *arguments, step=finetune.train_step):
        with engine.module.model.norm.register_forward_hook(
            lambda _, __, output: output * torch.nan if engine.global_steps == 1 else output
        ):
            return step(engine, *arguments)

    with mock.patch.object(finetune, "train_step", train_step):
        assert run(asked)["skipped_steps"] == 1
    assert (logged(asked.out, "loss")[1], saved_steps(asked.out)) == (None, [2, 4])


@pytest.mark.parametrize("moment", ["a step", "a save", "the last save", "the export"])
def test_a_job_whose_folder_another_has_taken_stops(asked, moment):
    theirs, begin = {}, Publication.begin

    def pause():
        if not theirs:
            theirs["begun"] = True
            shutil.rmtree(asked.out)
            run(replace(asked, seed=4, steps=3))
            theirs.update(files=contents(asked.out))

    def report(event):
        stages = {"a step": ("Training", 1), "the last save": ("Saving a checkpoint", 0)}
        if (event.stage, event.done) == (stages | {"the export": ("Saving the model", 0)}).get(moment):
            pause()

    def begin_late(publication):
        if moment == "a save":
            pause()
        begin(publication)

    job = prepared(replace(asked, saving=Saving(every=STEPS)) if moment == "the last save" else asked)
    with mock.patch.object(Publication, "begin", begin_late), pytest.raises(CheckpointError, match="no longer holds"):
        job(report)
    assert contents(asked.out) == theirs["files"]


def lose_the_folder(job):
    with pytest.raises(CheckpointError, match="no longer holds"):
        job(lambda event: event.done == 1 and torch.distributed.get_rank() == 0 and shutil.rmtree(job.out))


def test_all_ranks_stop_when_the_folder_is_gone(asked):
    run_ranks(2, lose_the_folder, prepared(asked, 2))
    assert not asked.out.exists()


def block(path):
    shutil.rmtree(path)
    path.write_text("mine")


@pytest.mark.parametrize(
    ("name", "spoil", "words"),
    [
        ("tensorboard", shutil.rmtree, "was removed"),
        ("tensorboard", block, "cannot write"),
        ("metrics.jsonl", os.unlink, "was removed"),
    ],
)
def test_a_record_that_is_lost_in_mid_run_is_a_warning(asked, name, spoil, words):
    notes = []
    with warnings_as_notes(notes.append):
        result = prepared(asked)(lambda event: event.done == 2 and spoil(asked.out / name))
    assert sum(words in note.text and name in note.text for note in notes) == 1
    assert (result["losses"], weights(asked.out)) == (unbroken(asked)["losses"], weights(asked.out.parent / "unbroken"))
    if spoil is not block:
        assert (board_steps(asked.out) if name == "tensorboard" else logged(asked.out, "step")) == [3, 4]


@contextmanager
def bound_by_permissions():
    """Root writes whatever the mode bits say, so this thread lays its capabilities down for a while."""
    if os.geteuid():
        yield
        return
    if sys.platform != "linux":
        pytest.skip("root ignores permissions")
    libc, header, usual = ctypes.CDLL(None), (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert libc.capget(header, usual) == 0
    assert libc.capset(header, (ctypes.c_uint32 * 6)(usual[0] & ~0b10, *usual[1:])) == 0  # CAP_DAC_OVERRIDE
    try:
        yield
    finally:
        assert libc.capset(header, usual) == 0


def test_a_resume_that_could_not_save_is_refused_at_the_start(asked):
    run(asked)
    events, job = [], prepared(replace(asked, steps=6))
    (asked.out / "checkpoints").chmod(0o555)
    with bound_by_permissions():
        with pytest.raises(ShardwiseError, match="Permission denied") as caught:
            job(events.append)
        assert [event for event in events if isinstance(event, Progress)] == []
        assert isinstance(caught.value, ConfigError)
        assert run(asked)["resumed_from"] == 4  # which has nothing to save


@pytest.mark.parametrize("tp", [1, 2])
def test_a_planned_run_goes_on_with_other_ranks(asked, tp):
    config = asked.data.with_name("ds.json")
    choice = ["--stage=3", f"--tp={tp}", "--no-activation-checkpointing", "--seq-len=24", "--batch-size=8"]
    plan(asked.model, "--ranks=2", "--memory=9GB", *choice, f"--out={config}")
    asked = with_flags(asked, config=config, batch_size=None)
    run(asked, 2, stop_at=2)
    resumed = run(asked)
    assert resumed["resumed_from"] == 2
    assert resumed["losses"] == pytest.approx(unbroken(asked, 2)["losses"], rel=1e-5)


def overwriting(request, **changes):
    return replace(request, saving=Saving(overwrite=True), **changes)


def write(name, text="mine"):
    def fill(out):
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_text(text)

    return fill


def save_a_scripts_checkpoint(out):
    sw.initialize(model=torch.nn.Linear(2, 2), config={"train_batch_size": 1})[0].save_checkpoint(out / "checkpoints")


FOREIGN = {
    "metrics": write("metrics.jsonl", '{"step": 1, "accuracy": 0.5}\n'),
    "checkpoints of another kind": write("checkpoints/epoch=3.ckpt"),
    "a model": save_tiny_model,
    "a model in model/": lambda out: save_tiny_model(out / "model"),
    "a script's checkpoint": save_a_scripts_checkpoint,
}


@pytest.mark.parametrize("kind", FOREIGN)
def test_a_folder_that_train_did_not_write_is_changed_only_on_request(asked, kind):
    FOREIGN[kind](asked.out)
    write(".lock")(asked.out)
    before = contents(asked.out)
    with pytest.raises(ConfigError, match="--overwrite"):
        run(asked)
    assert contents(asked.out) == before
    write("notes.txt")(asked.out)
    assert run(overwriting(asked))["losses"] == logged(asked.out, "loss")
    assert (saved_steps(asked.out), (asked.out / "notes.txt").read_text()) == ([4], "mine")


def test_logs_the_data_and_a_run_that_never_saved_are_not_in_the_way(asked):
    write("slurm-1.out")(asked.out)
    asked = replace(asked, data=asked.data.rename(asked.out / "a.jsonl"))
    job = asked.prepare(1, asked.out.parent, ignore)
    with pytest.raises(ZeroDivisionError):
        job(lambda event: 1 / (1 - event.done))
    write("notes.txt")(asked.out)
    assert (run(asked)["resumed_from"], logged(asked.out, "step")) == (None, [1, 2, 3, 4])


def test_overwrite_replaces_another_run_but_never_its_own_or_what_it_reads(asked):
    run(asked)
    assert run(overwriting(asked, steps=5))["resumed_from"] == 4
    with pytest.raises(ConfigError, match=r"would remove .*model, which this run reads"):
        run(overwriting(asked, model=str(asked.out / "model")))
    asked.data.with_name("ds.json").write_text(json.dumps({"train_micro_batch_size_per_gpu": 2}))
    other = with_flags(overwriting(asked, seed=4, steps=2), config=asked.data.with_name("ds.json"), batch_size=None)
    assert run(other)["losses"] == logged(asked.out, "loss") == unbroken(other)["losses"]
    assert weights(asked.out) == weights(asked.out.with_name("unbroken"))
    assert (saved_steps(asked.out), board_steps(asked.out)) == ([2], [1, 2])


@pytest.mark.parametrize("rank", [None, 2])
def test_a_stopped_run_is_a_model_for_a_new_one_but_not_in_its_own_folder(asked, rank):
    old = with_flags(asked, lora=LoraFlags(rank))
    run(old, stop_at=2)
    before = contents(asked.out)
    with pytest.raises(ConfigError, match="which this run reads"):
        run(overwriting(asked, model=str(asked.out)))
    from_checkpoint = run(replace(asked, model=str(asked.out), out=asked.out.with_name("new"), steps=2))
    assert contents(asked.out) == before
    run(replace(with_flags(old, lora=LoraFlags(rank, merge=bool(rank))), steps=2))
    from_model = unbroken(replace(asked, model=str(asked.out / "model"), steps=2))
    assert from_checkpoint["losses"] == pytest.approx(from_model["losses"], rel=1e-5)
