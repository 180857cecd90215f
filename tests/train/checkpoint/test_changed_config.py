"""A resume under other hyperparameters, against PyTorch with those values changed at the same step."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.optim import AdamW, lr_scheduler

import shardwise as sw
from shardwise.checkpoint.native.manifest import read_manifest
from tests.checkpoint.support import MLP, logged, state_of, trained
from tests.support.models import seeded
from tests.support.ranks import run_ranks
from tests.support.training import assert_equal


def with_options(**options):
    return replace(MLP, make_optimizer=partial(MLP.make_optimizer, **options))


def resume(run, folder):
    engine = run.engine(3)
    with logged() as warnings:
        engine.load_checkpoint(folder)
    for step in 2, 3:
        run.step(engine, step)
    engine.save_checkpoint(folder / "next")
    with logged() as later:
        run.engine(1).load_checkpoint(folder / "next")
    return state_of(engine)["weights"], warnings + later


@pytest.mark.parametrize("change", [{"lr": 0.05}, {"weight_decay": 0.5}, {"betas": (0.5, 0.9)}])
def test_a_changed_value_takes_effect_and_is_told_once(change, tmp_path):
    trained().save_checkpoint(tmp_path)
    model = seeded(MLP.make_model)
    optimizer = MLP.make_optimizer(model.parameters())
    for step, batch in enumerate(MLP.batches):
        optimizer.param_groups[0].update(change if step == 2 else {})
        MLP.compute_loss(model, batch, step, 0).backward()
        optimizer.step()
        optimizer.zero_grad()
    results = run_ranks(2, resume, with_options(**change), tmp_path)
    for weights, _ in results:
        assert_equal(weights, dict(model.named_parameters()))
    (warning,) = [line for _, lines in results for line in lines]
    assert f"has changed {next(iter(change))} from" in warning


def test_what_the_script_set_comes_back_under_the_same_config(tmp_path):
    engine = trained()
    engine.optimizer.param_groups[0].update(lr=0.003, weight_decay=0.7)
    engine.save_checkpoint(tmp_path)
    for run, expected in (MLP, (0.003, 0.7)), (with_options(lr=0.05), (0.05, 0.7)):
        (resumed := run.engine(1)).load_checkpoint(tmp_path)
        assert (resumed.get_lr()[0], resumed.optimizer.param_groups[0]["weight_decay"]) == expected


def sequential(optimizer):
    parts = [lr_scheduler.LinearLR(optimizer, 0.1, total_iters=2), lr_scheduler.ExponentialLR(optimizer, 0.5)]
    return lr_scheduler.SequentialLR(optimizer, parts, [2])


SCHEDULES = {
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    "step": partial(lr_scheduler.StepLR, step_size=2, gamma=0.5),
    "cosine": partial(lr_scheduler.CosineAnnealingLR, T_max=9, eta_min=0.004),
    "sequential": sequential,
}


def rates_of(engine, steps):
    rates = []
    for _ in range(steps):
        rates += engine.get_lr()
        MLP.step(engine, 0)
    return rates


def without_record(folder):
    manifest = read_manifest(folder)
    manifest.run.pop("configured", None)
    (folder / "manifest.json").write_bytes(manifest.to_bytes())


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_goes_on_from_its_step_at_the_new_rate(name, recorded, tmp_path):
    trained(steps=3, lr_scheduler=SCHEDULES[name]).save_checkpoint(tmp_path, "tag")
    if not recorded:
        without_record(tmp_path / "tag")
    unbroken, resumed = (with_options(lr=0.05).engine(1, lr_scheduler=SCHEDULES[name]) for _ in range(2))
    expected = rates_of(unbroken, 6)[3:]
    with logged() as warnings:
        resumed.load_checkpoint(tmp_path)
    assert rates_of(resumed, 3) == pytest.approx(expected, rel=1e-12)
    assert ["lr from 0.01 to 0.05" in line for line in warnings] == [True]
    if recorded and name != "cosine":  # once past the step, a scheduler is scaled, and that moves its floor too
        resumed.load_checkpoint(tmp_path)
        assert rates_of(resumed, 3) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    ("kind", "before", "after", "told"),
    [
        ("StepLR", {"step_size": 2, "gamma": 0.5}, {"step_size": 2, "gamma": 0.9}, "gamma from 0.5 to 0.9"),
        ("OneCycleLR", {"max_lr": 0.1, "total_steps": 9}, {"max_lr": 0.2, "total_steps": 20}, "max_lr from 0.1 to 0.2"),
        ("WarmupLR", {"warmup_max_lr": 0.1}, {"warmup_max_lr": 0.2}, "lr from 0.1 to 0.2"),
    ],
)
def test_a_changed_scheduler_block_takes_effect(kind, before, after, told, tmp_path):
    old, new = (replace(MLP, config={"scheduler": {"type": kind, "params": params}}) for params in (before, after))
    trained(steps=3, run=old).save_checkpoint(tmp_path)
    with logged() as warnings:
        (resumed := new.engine(1)).load_checkpoint(tmp_path)
    assert rates_of(resumed, 3) == pytest.approx(rates_of(new.engine(1), 6)[3:], rel=1e-12)
    assert [told in line for line in warnings] == [True]


def test_a_checkpoint_that_cannot_tell_who_set_a_value_names_both(tmp_path):
    trained().save_checkpoint(tmp_path, "tag")
    without_record(tmp_path / "tag")
    with logged() as warnings:
        (resumed := with_options(lr=0.05).engine(1)).load_checkpoint(tmp_path)
    assert resumed.get_lr() == [0.01]
    assert ["lr from 0.05 to 0.01" in line for line in warnings] == [True]


@pytest.mark.parametrize(("kind", "option"), [(AdamW, "amsgrad"), (torch.optim.RMSprop, "centered")])
def test_a_new_option_that_needs_state_is_refused(kind, option, tmp_path):
    trained(run=replace(MLP, make_optimizer=kind)).save_checkpoint(tmp_path)
    with pytest.raises(sw.CheckpointError, match="load_optimizer_states=False"):
        replace(MLP, make_optimizer=partial(kind, **{option: True})).engine(1).load_checkpoint(tmp_path)
