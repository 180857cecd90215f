"""What a run did before a save, or has done since, and that neither the model nor the config shows."""

import random
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import optim

import shardwise as sw
from tests.checkpoint.support import LLAMA, MLP, half_frozen, logged, state_of, trained
from tests.support import models
from tests.support.ranks import run_ranks
from tests.support.training import assert_identical

HALF_FROZEN = replace(MLP, make_model=half_frozen)


def only_trained(model):
    return [param for param in model.parameters() if param.requires_grad]


@pytest.mark.parametrize("run", [HALF_FROZEN, replace(HALF_FROZEN, group_parameters=only_trained)])
def test_a_weight_that_was_trained_once_is_never_left_out(run, tmp_path):
    engine = trained()
    engine.layers[0].requires_grad_(False)
    weights = state_of(engine)["weights"]
    for _ in range(3):
        engine.save_checkpoint(tmp_path, exclude_frozen_parameters=True)
        engine = run.engine(2)
        engine.load_checkpoint(tmp_path)
        assert_identical(state_of(engine)["weights"], weights)


@pytest.mark.parametrize("make_optimizer", [MLP.make_optimizer, partial(optim.Adagrad, initial_accumulator_value=0.1)])
def test_rolling_back_past_an_unfreeze(make_optimizer, tmp_path):
    run = replace(HALF_FROZEN, make_optimizer=make_optimizer)
    engine = trained(run=run)
    engine.save_checkpoint(tmp_path, "whole")
    engine.save_checkpoint(tmp_path, "part", exclude_frozen_parameters=True)
    saved = state_of(engine)
    engine.layers[0].requires_grad_(True)
    run.step(engine, 2)
    later = state_of(engine)
    with pytest.raises(sw.CheckpointError, match=r"have been trained since: layers\.0\."):
        engine.load_checkpoint(tmp_path, "part")
    assert_identical(state_of(engine), later)
    for tag in ("whole", "part"):  # the first brings back what the second lacks
        engine.load_checkpoint(tmp_path, tag)
        assert_identical(state_of(engine), saved)
    run.step(engine, 2)
    assert_identical(state_of(engine), later)
    with logged() as warnings:
        engine.load_checkpoint(tmp_path, "part", load_module_strict=False)
    assert "They are left as they are" in warnings[0]


class Slowing(optim.Optimizer):
    """Counts its steps once for all weights."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        self.state["k"] = self.state.get("k", torch.zeros(1)) + 1
        for group in self.param_groups:
            for param in group["params"]:
                param.sub_(param.grad, alpha=group["lr"] / self.state["k"].item())


class Secretive(Slowing):
    def state_dict(self):
        return super().state_dict() | {"secret": 1}


def keep_common_state(folder):
    run = replace(MLP, make_optimizer=Slowing)
    engine = run.engine(2)
    for step in range(3):
        engine.save_checkpoint(folder, step)
        run.step(engine, step)
    final = state_of(engine)
    for start, resumed in [(2, run.engine(3)), (0, engine)]:
        resumed.load_checkpoint(folder, start)
        for step in range(start, 3):
            run.step(resumed, step)
        assert_identical(state_of(resumed), final)

    engine.optimizer.state["k"] += engine.global_rank
    with pytest.raises(sw.CheckpointError, match="differs between ranks 0 and 1"):
        engine.save_checkpoint(folder)
    engine.optimizer.state[torch.zeros(2)] = {"slow": torch.ones(2)}
    with pytest.raises(sw.CheckpointError, match="a tensor that is no parameter"):
        engine.save_checkpoint(folder)
    with pytest.raises(sw.CheckpointError, match=r"'secret' of Secretive\.state_dict"):
        replace(MLP, make_optimizer=Secretive).engine(0).save_checkpoint(folder)


def test_optimizer_state_of_no_weight_is_saved_or_refused(tmp_path):
    run_ranks(2, keep_common_state, tmp_path)


def scheduled(kind, **params):
    return replace(MLP, config={"scheduler": {"type": kind, "params": {"warmup_num_steps": 8, **params}}})


def test_a_schedule_that_is_gone_or_another_is_told(tmp_path):
    saved = trained(run=scheduled("WarmupLR"))
    saved.save_checkpoint(tmp_path)
    cosine = scheduled("WarmupCosineLR", total_num_steps=20, warmup_min_ratio=0.5)
    for run, options, rates, told in [
        (MLP, {}, saved.get_lr(), ["this engine has no scheduler"]),
        (MLP, {"load_lr_scheduler_states": False}, [0.01], []),
        (cosine, {}, trained(run=cosine).get_lr(), ["the state of WarmupLR, but the scheduler is WarmupCosineLR"]),
    ]:
        engine = run.engine(1)
        with logged() as warnings:
            engine.load_checkpoint(tmp_path, **options)
        assert engine.get_lr() == rates
        assert all(text in warning for text, warning in zip(told, warnings, strict=True))


def batch_size_after_load(folder, configured, accumulation):
    engine = replace(MLP, accumulation=accumulation, config={"train_batch_size": configured}).engine(1)
    with logged() as warnings:
        engine.load_checkpoint(folder)
    return engine.train_batch_size(), len(warnings)


def test_a_batch_size_that_the_script_set_comes_back(tmp_path):
    engine = replace(MLP, accumulation=3).engine(1)
    engine.save_checkpoint(tmp_path, "before")
    engine.set_train_batch_size(8)
    engine.save_checkpoint(tmp_path, "after")
    assert batch_size_after_load(tmp_path, 6, 3) == (8, 0)
    assert batch_size_after_load(tmp_path, 6, 2) == (6, 1)  # micro-batches of 3
    assert batch_size_after_load(tmp_path, 12, 6) == (12, 0)
    engine.load_checkpoint(tmp_path, "before")
    assert engine.train_batch_size() == 6


def draw_after(call, folder, seed):
    """Only NumPy is seeded by rank."""
    engine = MLP.engine(1)
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed + engine.global_rank)
    getattr(engine, call)(folder)
    return (torch.rand(()).item(), random.random()), np.random.rand()


@pytest.mark.parametrize("world", [1, 2])
def test_streams_that_the_ranks_share_stay_shared(world, tmp_path):
    (shared, _), *_ = run_ranks(world, draw_after, "save_checkpoint", tmp_path, 10)
    resumed = run_ranks(3, draw_after, "load_checkpoint", tmp_path, 20)
    assert [draws for draws, _ in resumed] == [shared] * 3
    assert len({own for _, own in resumed}) == 3


def test_the_loop_in_the_manual_stops_at_its_limit_and_resumes(tmp_path, monkeypatch):
    page = (Path(__file__).parents[3] / "docs" / "checkpoints.md").read_text(encoding="utf-8")
    code = page.partition("```python\n")[2].partition("```")[0].replace("% 500", "% 2")
    monkeypatch.chdir(tmp_path)
    dataset = [{"input_ids": row, "labels": row} for row in LLAMA.batches[0]["input_ids"]]
    config = {"train_batch_size": 2, "gradient_accumulation_steps": 2, "optimizer": {"type": "AdamW"}}
    for limit in (1, 5, 5):
        names = {"sw": sw, "model": models.llama(), "dataset": dataset, "config": config}
        exec(code.replace("10_000", str(limit)), names)
        assert (names["engine"].global_steps, names["tokens"]) == (limit, limit * 2 * 3)
        assert (tmp_path / "run" / "latest").read_text() == f"global_step{limit}"
