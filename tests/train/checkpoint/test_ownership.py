"""What a save or an export may replace: never another run's work, and never a good state with a diverged one."""

import os
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import shardwise as sw
from shardwise.checkpoint.native.manifest import read_manifest
from shardwise.recipes import checkpoint as offline
from tests.checkpoint.support import LLAMA, MLP, damage_tensor, logged, rank_file, state_of, trained
from tests.support.ranks import run_ranks
from tests.support.training import assert_identical


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def tags_in(folder):
    return {path.parent.name for path in folder.glob("*/manifest.json")}


def numbered(*steps):
    return {f"global_step{step}" for step in steps}


def go_on(engine, folder, steps, **options):
    for _ in range(steps):
        MLP.step(engine, engine.global_steps % 4)
        engine.save_checkpoint(folder, **options)


@pytest.mark.parametrize("other", [LLAMA, MLP], ids=["another model", "another run of the same"])
def test_keep_last_leaves_another_runs_checkpoints(other, tmp_path):
    trained(run=other, steps=0).save_checkpoint(tmp_path)
    go_on(MLP.engine(2), tmp_path, 3, keep_last=1)
    assert tags_in(tmp_path) == numbered(0, 3)


def test_keep_last_prunes_only_the_tags_that_are_numbered_like_the_new_one(tmp_path):
    engine = trained(steps=1)
    for tag in "best", "epoch1", "epoch2":
        engine.save_checkpoint(tmp_path, tag)
    go_on(engine, tmp_path, 3, keep_last=2)
    assert tags_in(tmp_path) == {"best", "epoch1", "epoch2"} | numbered(3, 4)
    engine.save_checkpoint(tmp_path, "epoch10", keep_last=2)
    engine.save_checkpoint(tmp_path, "final", keep_last=1)
    assert tags_in(tmp_path) == {"best", "final", "epoch2", "epoch10"} | numbered(3, 4)


def save_over(folder):
    engine, before = trained(), files_in(folder)
    with pytest.raises(sw.CheckpointError, match=r"global_step2 is a checkpoint of another run.*overwrite=True"):
        engine.save_checkpoint(folder)
    assert files_in(folder) == before
    engine.save_checkpoint(folder, overwrite=True)
    resumed = MLP.engine(1)
    resumed.load_checkpoint(folder)
    assert_identical(state_of(resumed), state_of(engine))


def test_another_runs_tag_is_replaced_only_on_request(tmp_path):
    trained(run=LLAMA).save_checkpoint(tmp_path)
    run_ranks(2, save_over, tmp_path)


@pytest.mark.parametrize("of_first_format", [False, True])
def test_a_resume_is_the_same_run_and_a_start_from_its_weights_is_not(of_first_format, tmp_path):
    go_on(MLP.engine(2), tmp_path, 3)
    for tag in tags_in(tmp_path) if of_first_format else ():
        manifest = read_manifest(tmp_path / tag)
        del manifest.run["run_id"], manifest.run["health"], manifest.run["configured"]
        (tmp_path / tag / "manifest.json").write_bytes(manifest.to_bytes())
    tuned = MLP.engine(2)
    tuned.load_checkpoint(tmp_path, load_module_only=True)
    with pytest.raises(sw.CheckpointError, match="another run"):
        go_on(tuned, tmp_path, 1)
    damage_tensor(rank_file(tmp_path / "global_step3", 0), "weight/")
    for kept in (2, 3), (3, 4):
        (resumed := MLP.engine(3)).load_checkpoint(tmp_path)
        go_on(resumed, tmp_path, 1, keep_last=2)
        resumed.export(tmp_path / "model")
        assert tags_in(tmp_path) == numbered(*kept)


def export_over(folder):
    engine, before = trained(3), files_in(folder)
    with pytest.raises(sw.ConfigError, match=r"model\.safetensors exists.*overwrite=True"):
        engine.export(folder)
    assert files_in(folder) == before
    engine.export(folder, overwrite=True)
    MLP.step(engine, 2)
    engine.export(folder)
    assert_identical(load_file(folder / "model.safetensors"), state_of(engine)["weights"])


@pytest.mark.parametrize("writer", ["transformers", "another run"])
def test_an_export_replaces_another_model_only_on_request_and_then_wholly(writer, tmp_path):
    if writer == "transformers":
        LLAMA.make_model().save_pretrained(tmp_path)
    else:
        LLAMA.engine(0).export(tmp_path)
    for name in "tokenizer.json", "notes.txt":
        (tmp_path / name).write_text("{}")
    run_ranks(2, export_over, tmp_path)
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["model.safetensors", "notes.txt"]


def test_an_export_may_lie_beside_the_runs_other_files(tmp_path):
    engine = trained()
    (tmp_path / "tokenizer.json").write_text("the script's")
    engine.save_checkpoint(tmp_path)
    engine.save_16bit_model(tmp_path)
    before = files_in(tmp_path)
    for overwrite in False, False, True:
        engine.export(tmp_path, overwrite=overwrite)
        assert before.items() < files_in(tmp_path).items()


def poison_the_loss(model, batch, step, rank):
    return MLP.compute_loss(model, batch, step, rank) * (torch.nan if getattr(model, "is_poisoned", False) else 1)


def diverge(folder, how, config):
    run = replace(MLP, compute_loss=poison_the_loss, config=config)
    engine = trained(3, run=run)
    good = state_of(engine)
    for tag in None, "last":
        engine.save_checkpoint(folder, tag)
    engine.export(folder / "model", torch.float32)
    if how == "rate":
        engine.optimizer.param_groups[0]["lr"] = 1e12
    elif how == "weight":  # in the last rank's rows alone
        value = sw.utils.safe_get_full_fp32_param(weight := engine.layers[0].weight)
        value[-1, 0] = torch.nan
        sw.utils.safe_set_full_fp32_param(weight, value)
    else:
        engine.is_poisoned = True
    with logged() as warnings:
        for step in range(3):
            run.step(engine, step)
            engine.save_checkpoint(folder, keep_last=1, asynchronous=step == 1)
    assert tags_in(folder) == {"last"} | numbered(2, 5)
    assert engine.global_rank or any("keep_last spares" in line for line in warnings)
    with pytest.raises(sw.CheckpointError, match="has diverged"):
        engine.save_checkpoint(folder, "last")
    with pytest.raises(sw.ModelError, match="has diverged"):
        engine.export(folder / "model")
    assert_identical(load_file(folder / "model/model.safetensors"), good["weights"])
    for tag in "last", "global_step2":
        (engine := run.engine(2)).load_checkpoint(folder, tag)
        assert_identical(state_of(engine), good)
    go_on(engine, folder, 1, keep_last=1)
    assert tags_in(folder) == {"last"} | numbered(3)


FP16 = {"fp16": {"enabled": True, "initial_scale_power": 8}}


@pytest.mark.parametrize(("how", "config"), [("rate", {}), ("weight", {}), ("loss", {}), ("loss", FP16)])
def test_a_run_that_diverges_keeps_its_good_checkpoint_and_model(how, config, tmp_path):
    run_ranks(2, diverge, tmp_path, how, config)


def test_a_loss_that_blows_up_and_stays_finite_prunes_no_good_checkpoint(tmp_path):
    engine = trained(run=replace(MLP, make_optimizer=partial(torch.optim.Adam, lr=1e-3, betas=(0.0, 0.0))))
    engine.save_checkpoint(tmp_path)
    for rate in 3.0, 0.0, 0.0, 0.0, 0.0:
        engine.optimizer.param_groups[0]["lr"] = rate
        MLP.step(engine, 0)
    assert max(weight.abs().max() for weight in state_of(engine)["weights"].values()) < 10
    go_on(engine, tmp_path, 2, keep_last=1)
    assert (engine.skipped_steps, tags_in(tmp_path)) == (0, numbered(2, 9))


def test_a_checkpoint_after_one_bad_batch_outlasts_a_divergence(tmp_path):
    engine = trained(run=(run := replace(MLP, compute_loss=poison_the_loss)))
    engine.is_poisoned = True
    for step in range(3):
        run.step(engine, step)
        if step == 1:
            weight = engine.layers[0].weight
            sw.utils.safe_set_full_fp32_param(weight, torch.full(weight.shape, torch.nan))
        engine.save_checkpoint(tmp_path, keep_last=1)
    assert tags_in(tmp_path) == numbered(3, 5)


def test_an_overflow_of_the_loss_scale_is_no_divergence(tmp_path):
    engine = replace(MLP, config={"fp16": {"enabled": True, "initial_scale_power": 40}}).engine(2)
    engine.export(tmp_path / "model")
    engine.save_checkpoint(tmp_path)
    go_on(engine, tmp_path, 3, keep_last=1)
    engine.export(tmp_path / "model")
    assert (engine.skipped_steps, tags_in(tmp_path)) == (3, numbered(3))


COMMANDS = {
    "export": offline.export,
    "convert": lambda run, out: offline.convert(run, out, "shardwise"),
    "convert to deepspeed": lambda run, out: offline.convert(run, out, "deepspeed"),
}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_that_was_killed_finishes_when_run_again(command, tmp_path, monkeypatch):
    """A kill leaves the folder as it is before some rename, so each such state is copied and tried."""
    trained(run=LLAMA, steps=0).save_checkpoint(run := tmp_path / "run")
    out, copies = tmp_path / "out", []

    def copying(rename):
        def before(*args, **kwargs):
            copies.append(shutil.copytree(out, tmp_path / f"killed{len(copies)}"))
            return rename(*args, **kwargs)

        return before

    with monkeypatch.context() as patch:
        for name in "replace", "rename":
            patch.setattr(os, name, copying(getattr(os, name)))
        result = COMMANDS[command](run, out)
    assert len(copies) > 1
    for copy in copies:
        again = COMMANDS[command](run, copy)
        assert len(files_in(copy)) == len(files_in(out))
        if command == "export":
            assert files_in(copy) == files_in(out)
        else:
            assert offline.verify(copy)["path"] == again["out"] == str(copy / Path(result["out"]).name)


def test_a_conversion_does_not_become_another_runs_latest(tmp_path):
    trained(steps=1).save_checkpoint(tmp_path / "run")
    trained().save_checkpoint(tmp_path / "other")
    before = files_in(tmp_path)
    with pytest.raises(sw.ConfigError, match="another run"):
        offline.convert(tmp_path / "run", tmp_path / "other", "shardwise")
    assert files_in(tmp_path) == before
