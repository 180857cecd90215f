from functools import partial

import pytest
import torch

import shardwise as sw
from tests.support.models import MLP, ResNet, gpt2, image_batch, llama, loss_of, mixtral, seeded, vector_batch
from tests.support.ranks import run_ranks
from tests.support.training import SGD, assert_equal, assert_identical
from tests.train.moq.support import (
    assert_on_grids,
    computed_with,
    first,
    group,
    masters,
    rounded,
    run_of,
    second,
    widths,
)

exhaustive = partial(pytest.param, marks=pytest.mark.exhaustive)
small = partial(run_of, make_model=MLP, make_batch=vector_batch)


def follow_plain_loop(run, stage, grid):
    """The plain loop takes its gradients at the engine's rounded weights, or one flipped code would part the two."""
    engine, plain, unrounded = run.engine(stage), seeded(run.make_model), seeded(run.make_model)
    optimizer = run.make_optimizer(unrounded.parameters())
    for step, batch in enumerate(run.batches):
        assert_on_grids(engine, **grid)
        plain.load_state_dict(computed_with(engine), strict=False)
        loss_of(plain(**batch)).backward()
        for param, used in zip(unrounded.parameters(), plain.parameters(), strict=True):
            param.grad, used.grad = used.grad, None
        optimizer.step()
        run.step(engine, step)
        assert_equal(masters(engine), {name: param.detach() for name, param in unrounded.named_parameters()})
    assert_on_grids(engine, **grid)
    return computed_with(engine)


def in_forward(engine, batch):
    seen = {}
    for name, layer in engine.module.named_modules():
        if isinstance(layer, torch.nn.Linear | torch.nn.Embedding):
            layer.register_forward_hook(lambda layer, *_, name=name: seen.update({name: layer.weight.detach().clone()}))
    engine(**batch)
    return seen


def eight_to_four(config):
    results, run = [], run_of(config, steps=6)
    for stage in range(4):
        engine = run.engine(stage)
        for step in range(6):
            run.step(engine, step)
        results.append(in_forward(engine, run.batches[0]))
        assert widths(engine) == {4}
        assert len(results[-1]) == 16
        assert all(4 < len(each.unique()) <= 16 for weight in results[-1].values() for each in weight.view(4, -1))
        assert_identical(results[-1], results[0])


@pytest.mark.parametrize("config", [first(period=0, quantize_groups=4), second(group(period=0), quantize_groups=4)])
def test_every_stage_ends_on_the_same_sixteen_values(config):
    run_ranks(2, eight_to_four, config)


@pytest.mark.parametrize(
    ("world", "tensor_size", "stage", "make_model", "keys", "transport"),
    [
        (3, 1, 3, llama, {"quantize_groups": 5}, "shm"),
        exhaustive(2, 2, 1, gpt2, {"quantize_groups": 3, "quantize_type": "asymmetric"}, "gloo"),
        exhaustive(4, 2, 3, llama, {"quantize_groups": 7}, "deferred"),
        exhaustive(4, 2, 0, gpt2, {"quantize_groups": 2}, "packed"),
        exhaustive(3, 3, 2, llama, {"group_size": 16}, "shm"),
        exhaustive(2, 1, 2, mixtral, {"quantize_groups": 2}, "shm"),
    ],
)
def test_training_follows_a_plain_loop(world, tensor_size, stage, make_model, keys, transport):
    run = run_of(first(5, 3, **keys), make_model, steps=3, tensor_size=tensor_size, accumulation=2)
    grid = {"groups": keys.get("quantize_groups"), "group_size": keys.get("group_size")}
    run_ranks(world, follow_plain_loop, run, stage, grid | {"symmetric": len(keys) == 1}, transport=transport)


@pytest.mark.gpu
def test_a_gpu_rounds_as_a_cpu_does():
    config = first(4, 4, group_size=16, quantize_algo={"rounding": "stochastic"})
    on_gpu, on_cpu = (run_ranks(1, at_start, config, 3, 1, device=device)[0] for device in ("cuda", "cpu"))
    assert_identical(on_gpu, on_cpu)


def at_start(config, stage, tensor_size):
    engine = run_of(config, tensor_size=tensor_size).engine(stage)
    return {name: weight.cpu() for name, weight in computed_with(engine).items()}


def test_real_ranks_round_as_one_does():
    groups = group("q_proj|embed", 1, 1), group("mlp", 2, 2, group_size=8), group("[kvo]_proj", 5, 5)
    for config in (second(*groups, quantize_groups=3), first(3, 3, quantize_algo={"rounding": "stochastic"})):
        alone = at_start(config, 0, 1)
        for world, stage, tensor_size in ((3, 3, 1), (3, 0, 3), (2, 0, 1)):
            assert_identical(run_ranks(world, at_start, config, stage, tensor_size)[-1], alone)


def test_offloaded_state_changes_nothing(tmp_path):
    place = {"device": "nvme", "nvme_path": str(tmp_path)}
    offloaded = {"zero_optimization": {"stage": 3, "offload_optimizer": place, "offload_param": place}}
    usual, stored = (
        run_ranks(2, follow_plain_loop, run_of(first(3, 2) | more, frozen_first_layer, 2, vector_batch), 3, {})[0]
        for more in ({}, offloaded)
    )
    assert_identical(stored, usual)


@pytest.mark.exhaustive
def test_hybrid_sharding():
    config = first(3, 1, quantize_groups=3) | {"zero_optimization": {"stage": 3, "mics_shard_size": 2}}
    run_ranks(4, follow_plain_loop, small(config, steps=3), 3, {"groups": 3})


def test_another_optimizer_and_convolutions():
    run = run_of(second(group("conv|stem", 4, 3, group_size=7)), ResNet, 2, image_batch, make_optimizer=SGD)
    assert len(follow_plain_loop(run, 2, {"group_size": 7})["head.weight"].unique()) == 10


def course(run, name="layers.0.weight"):
    engine, found = run.engine(0), []
    for step in range(len(run.batches)):
        found.append(engine.quantization_bits()[name])
        assert_on_grids(engine)
        run.step(engine, step)
    return found


def test_the_period_doubles_from_the_offset_on():
    assert course(small(first(6, 3, period=2), steps=9)) == [6, 5, 5, 4, 4, 4, 4, 3, 3]
    assert course(small(first(6, 4, period=2, offset=2), steps=8, accumulation=2)) == [None, None, 6, 5, 5, 4, 4, 4]
    assert course(small(second(quantize_weight_in_forward=True, schedule_offset=1), steps=3)) == [None, 4, 4]


def test_each_group_has_its_own_course():
    run = small(second(group(r"\.0", 4, 1, 0), group(r"\.2", 16, 14, 2)), steps=5)
    assert (course(run), course(run, "layers.2.weight")) == ([3, 2, 1, 1, 1], [16, 15, 15, 14, 14])


def test_blending_starts_again_at_each_drop():
    run = small(first(5, 4, period=4, fp16_mixed_quantize={"enabled": True, "quantize_change_ratio": 0.4}))
    engine, name = run.engine(3), "layers.0.weight"
    for step, (bits, share) in enumerate([(5, 0.6), (5, 0.2), (5, 0), (4, 1), (4, 0.6), (4, 0.2), (4, 0)]):
        master = masters(engine)[name]
        expected = share * master + (1 - share) * rounded(master, bits)
        torch.testing.assert_close(computed_with(engine)[name], expected, rtol=1e-6, atol=1e-7)
        run.step(engine, step)


def with_overflow(model, batch, step, rank):
    return model(**batch) * (torch.inf if step == 1 and rank == 0 else 1)


def in_half(block):
    run = small(first(7, 4, quantize_groups=2) | block, steps=5, compute_loss=with_overflow)
    engine, found = run.engine(2), []
    for step in range(5):
        run.step(engine, step)
        assert_on_grids(engine, groups=2)
        found += widths(engine)
    assert (found, engine.skipped_steps) == ([5, 5, 5, 4, 4], 1)
    assert all(len(master.unique()) == master.numel() for master in masters(engine).values())


@pytest.mark.parametrize("block", [{"bf16": {"enabled": True}}, {"fp16": {"enabled": True, "loss_scale": 64}}])
def test_half_precision_and_a_step_that_overflows(block):
    run_ranks(2, in_half, block)


def frozen_first_layer():
    model = MLP()
    model.layers[0].requires_grad_(False)
    return model


def train_with_frozen(stage):
    run = run_of(first(6, 3), frozen_first_layer, 5, vector_batch)
    engine, original = run.engine(stage), seeded(MLP).layers[0].weight.detach()
    for step in range(4):
        run.step(engine, step)
        assert_on_grids(engine)
    assert widths(engine) == {3}
    assert torch.equal(masters(engine)["layers.0.weight"], original)
    engine.module.layers[0].requires_grad_(True)
    run.step(engine, 4)
    assert_on_grids(engine)
    assert 0 < (masters(engine)["layers.0.weight"] - original).abs().max() < 0.011  # one step from the floats


@pytest.mark.parametrize("stage", [1, 3])
def test_a_frozen_weight_is_rounded_from_its_floats(stage):
    run_ranks(2, train_with_frozen, stage)


def edit_weights(stage):
    run = small(first(3, 3, quantize_groups=2), make_optimizer=partial(torch.optim.SGD, lr=0))
    engine = run.engine(stage)
    weight, expected = engine.module.layers[0].weight, masters(engine)
    weight.data[12, 1] = expected["layers.0.weight"][12, 1] = 0.123
    run.step(engine, 0)
    assert_identical(masters(engine), expected)
    with sw.zero.GatheredParameters(weight, modifier_rank=1):
        if engine.global_rank == 1:
            weight.data[0, 0] = 0.9
    expected["layers.0.weight"][0, 0] = 0.9
    assert_identical(masters(engine), expected)
    assert_on_grids(engine, groups=2)
    sw.utils.safe_set_full_fp32_param(weight, expected["layers.0.weight"].mul_(0.7))
    assert_identical(masters(engine), expected)
    assert_on_grids(engine, groups=2)


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_edits_reach_the_master_and_rounded_values_do_not(stage):
    run_ranks(2, edit_weights, stage)
