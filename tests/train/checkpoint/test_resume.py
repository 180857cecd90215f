"""A run that is saved and resumed goes on as the unbroken one does: bit for bit on the same mesh."""

import math
import random
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

import shardwise as sw
from tests.checkpoint.support import LLAMA, MLP, half_frozen, logged, state_of, trained
from tests.support import models
from tests.support.ranks import run_ranks
from tests.support.training import ADAMW, SGD, Run, assert_equal, assert_identical, describe_engine
from tests.support.turns import in_turns

RESNET = Run(models.ResNet, models.batches(models.image_batch, steps=4))
BF16, FP16 = {"bf16": {"enabled": True}}, {"fp16": {"enabled": True, "initial_scale_power": 19, "hysteresis": 3}}


def train_and_save(run, stage, folder, at=2, **options):
    engine = trained(stage, at, run, **options)
    engine.save_checkpoint(folder)
    saved = state_of(engine)
    for step in range(at, len(run.batches)):
        run.step(engine, step)
    return saved, state_of(engine)


def resume(run, stage, folder, **options):
    engine = run.engine(stage, models.seeded(run.make_model, seed=5), **options)
    engine.load_checkpoint(folder)
    loaded = state_of(engine)
    for step in range(engine.global_steps, len(run.batches)):
        run.step(engine, step)
    return loaded, state_of(engine)


def check_exact(run, world, stage, folder, transport="shm", device="cpu", **options):
    place = {"transport": transport, "device": device}
    unbroken = run_ranks(world, train_and_save, run, stage, folder, **place, **options)
    options.pop("at", None)
    assert_identical(run_ranks(world, resume, run, stage, folder, **place, **options), unbroken)
    return unbroken


@pytest.mark.parametrize(("stage", "config"), list(in_turns(range(4), [{}, BF16])))
def test_the_same_mesh_goes_on_bit_for_bit(stage, config, tmp_path):
    check_exact(replace(LLAMA, config=config), 2, stage, tmp_path)


@pytest.mark.parametrize("transport", ["gloo", "packed", "deferred"])
def test_batch_norm_statistics_come_back(transport, tmp_path):
    first, second = check_exact(RESNET, 2, 3, tmp_path, transport)
    name = "stages.0.norm1.running_mean"
    assert torch.equal(first[0]["buffers"][name], second[0]["buffers"][name])
    for loaded, _ in run_ranks(3, resume, RESNET, 2, tmp_path):
        assert_identical(loaded, first[0])


@pytest.mark.gpu
@pytest.mark.parametrize("stage", [0, 3])
def test_dropout_on_a_gpu_goes_on_bit_for_bit(stage, tmp_path):
    check_exact(replace(MLP, make_model=DropoutMLP), 1, stage, tmp_path, device="cuda")


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_rank_count_changes(stage, tmp_path):
    (saved, _), _ = run_ranks(2, train_and_save, LLAMA, stage, tmp_path)
    expected = LLAMA.reference()
    for world, other_stage in [(1, stage), (3, stage), (3, stage - 1)]:
        for loaded, final in run_ranks(world, resume, LLAMA, other_stage, tmp_path):
            assert_identical(loaded, saved)
            assert_equal([final["weights"], final["state"]], [expected["weights"], expected["state"]])
            assert final["counters"][:2].tolist() == [4, 24]


@pytest.mark.parametrize(("before", "after"), [(BF16, {}), ({}, BF16)])
def test_precision_changes(before, after, tmp_path):
    (saved, _), _ = run_ranks(2, train_and_save, replace(MLP, config=before), 2, tmp_path)
    for loaded, _ in run_ranks(3, resume, replace(MLP, config=after), 3, tmp_path):
        assert_identical(loaded, saved)


def test_the_loss_scale_and_its_patience_come_back(tmp_path):
    run = replace(MLP, batches=models.batches(models.vector_batch, steps=10, rows=6), config=FP16)
    (saved, final), _ = check_exact(run, 2, 2, tmp_path, at=3)
    assert 3 == saved["counters"][2] < final["counters"][2] < 10  # skipped steps, before and after


OPTIMIZERS = {
    "sgd": SGD,
    "amsgrad": partial(ADAMW, amsgrad=True),
    "adagrad": partial(optim.Adagrad, initial_accumulator_value=0.1),
    "nadam": optim.NAdam,
    "asgd": optim.ASGD,
    "rprop": optim.Rprop,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_elementwise_optimizer_resumes(name, tmp_path):
    run = replace(RESNET, make_optimizer=OPTIMIZERS[name])  # it has a scalar weight, and fewer rows than ranks
    (saved, _), *_ = check_exact(run, 3, 2, tmp_path)
    assert_identical(resume(run, 0, tmp_path)[0], saved)


def loss_with_own_order(engine, batch, step, rank):
    engine.optimizer.param_groups[0]["params"] = list(engine.parameters())[:: -1 if rank else 1]
    return engine(**batch)


def test_the_ranks_may_list_a_groups_members_in_different_orders(tmp_path):
    check_exact(replace(MLP, compute_loss=loss_with_own_order), 2, 2, tmp_path)


def test_state_of_other_shapes_resumes_at_stage_0(tmp_path):
    check_exact(replace(MLP, make_optimizer=optim.Adafactor), 2, 0, tmp_path)


class Latecomer(models.MLP):
    def __init__(self):
        super().__init__()
        self.late = nn.Linear(7, 3)


def loss_with_latecomer(engine, batch, step, rank):
    return engine(**batch) + (engine.late(batch["x"]).square().mean() if step >= 2 else 0)


@pytest.mark.parametrize("at", [0, 2])
def test_state_that_does_not_exist_yet(at, tmp_path):
    run = replace(MLP, make_model=Latecomer, compute_loss=loss_with_latecomer)
    (saved, final), _ = check_exact(run, 2, 2, tmp_path, at=at)
    assert "exp_avg of late.bias" in final["state"].keys() - saved["state"].keys()


def roll_back(folder, stage):
    run = replace(MLP, make_model=Latecomer, compute_loss=loss_with_latecomer, accumulation=3)
    engine = run.engine(stage)
    run.step(engine, 0)
    engine.save_checkpoint(folder)
    saved = state_of(engine)
    run.step(engine, 2)
    final = state_of(engine)
    engine.backward(engine(**run.batches[3]))
    engine.step()  # the load comes in the middle of an accumulation
    engine.load_checkpoint(folder)
    assert_identical(state_of(engine), saved)
    run.step(engine, 2)
    assert_identical(state_of(engine), final)


@pytest.mark.parametrize("stage", [1, 3])
def test_a_running_engine_rolls_back(stage, tmp_path):
    run_ranks(2, roll_back, tmp_path, stage)


def loss_with_thaw(engine, batch, step, rank):
    engine.layers[0].requires_grad_(step >= 1)
    return engine(**batch)


def test_a_weight_unfrozen_midway_keeps_its_fp32_value(tmp_path):
    check_exact(replace(MLP, make_model=half_frozen, compute_loss=loss_with_thaw, config=BF16), 2, 2, tmp_path, at=3)


def warm_then_cosine(step):
    return (step + 1) / 3 if step < 3 else (1 + math.cos(math.pi * (step - 3) / 8)) / 2


def sequential(optimizer):
    stages = [lr_scheduler.LinearLR(optimizer, total_iters=3), lr_scheduler.CosineAnnealingLR(optimizer, 8)]
    return lr_scheduler.SequentialLR(optimizer, stages, [3])


SCHEDULES = {
    "lambda": {"lr_scheduler": partial(lr_scheduler.LambdaLR, lr_lambda=warm_then_cosine)},
    "sequential": {"lr_scheduler": sequential},
    "milestones": {"lr_scheduler": partial(lr_scheduler.MultiStepLR, milestones=[2, 7, 7])},
    "one cycle": {"lr_scheduler": partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=11)},
    "config": {},
}
LONG = replace(MLP, batches=models.batches(models.vector_batch, steps=9, rows=6))
WARMUP = {"scheduler": {"type": "WarmupCosineLR", "params": {"warmup_num_steps": 3, "total_num_steps": 11}}}


def rates(run, name, folder, resuming):
    run = replace(run, config=WARMUP if name == "config" else {})
    engine, seen = run.engine(2, **SCHEDULES[name]), []
    if resuming:
        engine.load_checkpoint(folder)
    for step in range(engine.global_steps, 9):
        if step == 5 and not resuming:
            engine.save_checkpoint(folder)
        seen.append([(group["lr"], group["betas"]) for group in engine.optimizer.param_groups])
        run.step(engine, step)
    return seen


def by_dimensions(model):
    return [{"params": [p for p in model.parameters() if p.ndim == ndim]} for ndim in (1, 2)]


@pytest.mark.parametrize("name", SCHEDULES)
def test_schedule_restarts(name, tmp_path):
    unbroken = rates(LONG, name, tmp_path, False)
    assert len({step[0] for step in unbroken[5:]}) > 1
    assert run_ranks(2, rates, LONG, name, tmp_path, True) == [unbroken[5:]] * 2
    regrouped = rates(replace(LONG, group_parameters=by_dimensions), name, tmp_path, True)
    assert regrouped == [step * 2 for step in unbroken[5:]]


class DropoutMLP(models.MLP):
    def __init__(self):
        super().__init__()
        self.layers[1] = nn.Dropout(0.3)


def train_on_loader(folder, save_at=None, accumulation=1, samples=24):
    """Ten steps of 6 samples. For each: the ids that this rank saw, its losses, and draws from the other generators."""
    data = models.seeded(models.vector_batch, samples)
    dataset = [{"id": index, "x": data["x"][index], "y": data["y"][index]} for index in range(samples)]
    config = {"train_batch_size": 6, "gradient_accumulation_steps": accumulation, "optimizer": {"type": "AdamW"}}
    config["zero_optimization"] = {"stage": 3}
    options = {"training_data": dataset, "config": config, "seed": 3 if save_at else 4}
    engine, _, loader, _ = sw.initialize(model=models.seeded(DropoutMLP), **options)
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(engine.global_rank + 10 if save_at else 0)
    if save_at is None:
        engine.load_checkpoint(folder)
    steps = {}
    while engine.global_steps < 10:
        for batch in loader:
            record = steps.setdefault(engine.global_steps, {"ids": [], "losses": [], "draws": []})
            record["ids"].append(batch.pop("id").tolist())
            record["losses"].append(engine.backward(engine(**batch)).item())
            record["draws"] += [torch.rand(()).item(), random.gauss(0, 1), np.random.randn()]
            engine.step()
            if engine.was_step_applied() and engine.global_steps == save_at:
                engine.save_checkpoint(folder)
    return {step: record for step, record in steps.items() if step < 10}


def global_batch(ranks, step):
    return [
        index for turn in zip(*(steps[step]["ids"] for steps in ranks), strict=True) for ids in turn for index in ids
    ]


@pytest.mark.parametrize("save_at", [6, 8], ids=["mid-epoch", "epoch's end"])
def test_data_order_and_random_state_go_on(save_at, tmp_path):
    unbroken = run_ranks(2, train_on_loader, tmp_path, save_at)
    later = range(save_at, 10)
    assert run_ranks(2, train_on_loader, tmp_path) == [{step: steps[step] for step in later} for steps in unbroken]

    for world, accumulation in [(3, 1), (1, 3)]:
        resumed = run_ranks(world, train_on_loader, tmp_path, accumulation=accumulation)
        assert [list(steps) for steps in resumed] == [list(later)] * world
        assert [global_batch(resumed, step) for step in later] == [global_batch(unbroken, step) for step in later]
        draws = [draw for steps in resumed for draw in steps[save_at]["draws"]]
        assert len(set(draws)) == len(draws)
        assert run_ranks(world, train_on_loader, tmp_path, accumulation=accumulation) == resumed


def test_other_data_starts_at_its_beginning(tmp_path):
    train_on_loader(tmp_path, save_at=6)
    with logged() as warnings:
        steps = train_on_loader(tmp_path, samples=18)
    assert sorted(index for step in (6, 7, 8) for index in global_batch([steps], step)) == list(range(18))
    assert warnings == ["The place in the data was not restored: there were 24 samples, now 18."]


def test_other_groups_keep_the_moments_and_their_own_settings(tmp_path):
    (saved, _), _ = run_ranks(2, train_and_save, MLP, 3, tmp_path)
    engine = replace(MLP, group_parameters=by_dimensions, make_optimizer=partial(ADAMW, lr=0.5)).engine(1)
    with logged() as warnings:
        engine.load_checkpoint(tmp_path)
    assert_identical(describe_engine(engine)["state"], saved["state"])
    assert engine.get_lr() == [0.5, 0.5]
    assert "groups" in warnings[0]
