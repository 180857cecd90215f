"""`optimizer_state: int8` stays close to fp32, in a quarter of the bytes, and is the same on every mesh."""

from dataclasses import replace
from functools import partial

import pytest
import torch

import shardwise as sw
from shardwise.kernels import AdamRule, moments
from shardwise.train.optim.packed_state import PackedMoment
from tests.support import models
from tests.support.ranks import run_ranks
from tests.support.training import Run, assert_identical, describe_engine
from tests.support.turns import extra

WIDE = partial(models.llama, hidden_size=128, intermediate_size=256, num_attention_heads=2, num_key_value_heads=2)
INT8 = {"shardwise": {"optimizer_state": "int8"}}
RUN = Run(WIDE, models.batches(models.token_batch, steps=6), partial(torch.optim.AdamW, lr=1e-3, eps=1e-6), config=INT8)


def packed_shard(count, working=None):
    torch.manual_seed(0)
    grad = torch.randn(count) * torch.rand(count) ** 8
    parts = [
        part
        for kind in (moments.MEAN, moments.VARIANCE)
        for part in (torch.zeros(count, dtype=kind), torch.zeros(count // 64))
    ]
    return moments.PackedShard(torch.randn(count), grad, *parts, working and torch.zeros(count, dtype=working))


@pytest.mark.parametrize("working", [None, torch.bfloat16])
def test_the_kernel_equals_its_twin(working):
    native, twin = packed_shard(64 * 1100, working), packed_shard(64 * 1100, working)
    for step in range(1, 4):
        rule = AdamRule(0.01, 0.9, 0.999, 1e-8, 0.1, True, step)
        for ours, theirs in zip(native[:6], twin, strict=False):
            theirs.copy_(ours)
        moments.packed_adam_step([native], rule, 0.5)
        moments.packed_adam_step_twin(twin, rule, 0.5, moments.dither_at(step, "cpu"))
        for ours, theirs in zip(native, twin, strict=True):
            if ours is not None and ours.dtype != torch.float32:  # rounding may tip a code over
                assert (ours != theirs).float().mean() < 1e-3
        torch.testing.assert_close((native[0], native[3], native[5]), (twin[0], twin[3], twin[5]))


@pytest.mark.parametrize("kind", [moments.MEAN, moments.VARIANCE])
def test_packing_undoes_unpacking(kind):
    values = torch.randn(50, 64) * torch.rand(50, 64) ** 20 * torch.logspace(-20, 10, 50)[:, None]
    values[3] = 0
    first, second = (PackedMoment(torch.zeros(50, 64, dtype=kind), torch.zeros(50)) for _ in range(2))
    second.copy_(first.copy_(values if kind == moments.MEAN else values.abs()))
    assert_identical((second.codes, second.scales), (first.codes, first.scales))
    assert ((first.abs() - values.abs()).abs() <= 0.008 * values.abs().amax(1, keepdim=True)).all()


def test_moments_follow_changes_that_are_smaller_than_a_code():
    shard = packed_shard(64)
    for step in range(1, 2001):  # the first element holds the scales up, and the others get no more gradient
        shard.grad.fill_(step <= 500)[0] = 1
        moments.packed_adam_step([shard], AdamRule(0.0, 0.9, 0.999, 1e-8, 0.0, True, step), 1.0)
    assert not shard.mean[1:].any()
    variance = moments.unpack(shard.variance, shard.variance_scales)[1:]
    assert variance.tolist() == pytest.approx([(1 - 0.999**500) * 0.999**1500] * 63, rel=0.2)


def distance(found, expected):
    """Of the weights, as a share of how far training has moved them."""
    start = dict(models.seeded(WIDE).named_parameters())
    pairs = [(found["weights"][name] - each, each - start[name]) for name, each in expected["weights"].items()]
    off, moved = (torch.nn.utils.get_total_norm(list(each)) for each in zip(*pairs, strict=True))
    return (off / moved).item()


def train(steps, zero, tensor_size=1, config=INT8, load=None, save=None, **saving):
    run = replace(RUN, tensor_size=tensor_size, config=config | {"zero_optimization": zero})
    engine = run.engine(None)
    if load:
        engine.load_checkpoint(load)
    for step in steps:
        run.step(engine, step)
        if save and step == 2:
            engine.save_checkpoint(save, **saving)
    engine.wait_for_checkpoint()
    with engine.zero.state_as_shards():
        kept = [each for state in engine.optimizer.state.values() for each in state.values()]
    size = sum(
        each.codes.nbytes + each.scales.nbytes if isinstance(each, PackedMoment) else each.nbytes for each in kept
    )
    return describe_engine(engine), size


@pytest.mark.parametrize(("ranks", "tensor_size", "stage"), [(3, 1, 3), (2, 2, 1), (2, 1, 0), extra(4, 2, 3)])
def test_is_close_to_fp32_and_closer_to_itself_on_one_rank(ranks, tensor_size, stage):
    alone, (_, wide) = train(range(6), {"stage": 0})[0], train(range(1), {"stage": 0}, config={})
    results = run_ranks(ranks, train, range(6), {"stage": stage}, tensor_size)
    assert 1e-4 < distance(alone, RUN.reference()) < 0.02
    assert distance(results[0][0], alone) < 1e-3
    assert sum(size for _, size in results) < 0.28 * wide * (1 if stage else ranks)


@pytest.mark.parametrize(("stage", "offload", "asynchronous"), [(3, False, True), (0, False, False), (2, True, True)])
def test_a_resume_is_exact(stage, offload, asynchronous, tmp_path):
    zero = {"stage": stage} | ({"offload_optimizer": {"device": "nvme", "nvme_path": str(tmp_path)}} if offload else {})
    unbroken = run_ranks(2, train, range(6), zero, save=tmp_path / "run", asynchronous=asynchronous)[0][0]
    assert_identical(run_ranks(2, train, range(3, 6), zero, load=tmp_path / "run")[0][0], unbroken)
    if offload:
        assert_identical(run_ranks(2, train, range(6), {"stage": stage})[0][0], unbroken)


@pytest.mark.parametrize(("first", "second"), [(INT8, {}), ({}, INT8)])
def test_a_checkpoint_resumes_with_the_other_kind_of_state_on_another_mesh(first, second, tmp_path):
    run_ranks(2, train, range(3), {"stage": 3}, 2, first, save=tmp_path)
    assert distance(run_ranks(3, train, range(3, 6), {"stage": 1}, 1, second, tmp_path)[0][0], RUN.reference()) < 0.02


def edit_the_state():
    engine = RUN.engine(3)
    RUN.step(engine, 0)
    weight = engine.module.model.layers[0].mlp.up_proj.weight
    state = engine.optimizer.state[weight]
    before = state["exp_avg"].clone()
    state["exp_avg"].mul_(2)
    assert_identical(sw.utils.safe_get_full_optimizer_state(weight, "exp_avg"), 2 * before)
    state["exp_avg_sq"] = torch.ones(weight.shape)
    RUN.step(engine, 1)
    assert 0.99 < state["exp_avg_sq"].min() <= state["exp_avg_sq"].max() < 1


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_script_reads_and_writes_the_moments(ranks):
    run_ranks(ranks, edit_the_state)
