"""What compiling and recomputing a block must keep as it is, and what they must not repeat."""

import copy
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch import nn

import shardwise as sw
from shardwise.train.zero.access.mirrors import Mirrors
from shardwise.train.zero.all_gather import AllGatherBuffers
from tests.support import models
from tests.support.ranks import run_ranks
from tests.support.training import SGD, Run, assert_equal, describe_engine
from tests.train.passes.support import check, make_run, watching


def engine_of(model, stage=0, **keys):
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": stage}, "shardwise": keys}
    return sw.initialize(model=model, optimizer=SGD(model.parameters()), config=config)[0]


def with_dropout(tensor_size, keys):
    run = make_run(partial(models.gpt2, 0.3), 2, tensor_size, **keys)
    with watching() as (said, _):
        engine = run.engine(3)
        torch.manual_seed(engine.data_rank)
        return describe_engine(engine, [run.step(engine, step) for step in range(2)]), said


@pytest.mark.parametrize("tensor_size", [1, 2])
@pytest.mark.parametrize(
    "keys", [{"recompute": "full"}, {"recompute": "selective"}, {"recompute": "full", "compile": True}]
)
def test_dropout_draws_as_without(keys, tensor_size):
    (expected, _), (result, said) = (run_ranks(2, with_dropout, tensor_size, each)[0] for each in ({}, keys))
    assert_equal(result, expected)
    assert ["it has dropout" in line for line in said] == [True] * (tensor_size > 1 and "compile" in keys)


def count_gathers(keys, own_checkpointing=False):
    model = models.seeded(models.llama, num_hidden_layers=5)
    if own_checkpointing:
        model.activation_checkpointing_enable({"use_reentrant": False})
    engine, serve, served = engine_of(model, 3, **keys), AllGatherBuffers.serve, []
    with (
        patch.object(AllGatherBuffers, "serve", lambda cache, unit: served.append(unit.name) or serve(cache, unit)),
        patch.object(Mirrors, "open", side_effect=AssertionError("a weight was gathered alone")),
    ):
        engine.backward(engine(**models.token_batch(2)).loss)
    return max(map(served.count, served))


@pytest.mark.parametrize(("mode", "own"), [("selective", False), ("full", False), ("full", True), ("none", True)])
def test_a_weight_is_gathered_once_for_each_direction(mode, own):
    assert run_ranks(2, count_gathers, {"recompute": mode}, own) == [2, 2]


def saved_bytes(mode):
    engine, batch = (
        engine_of(models.seeded(models.llama, num_hidden_layers=6), recompute=mode),
        models.token_batch(4, 64),
    )
    with torch.profiler.profile(profile_memory=True) as profile:
        output = engine(**batch)
    assert output.loss.requires_grad
    return sum(each.nbytes() for each in profile.profiler.kineto_results.events() if each.name() == "[memory]")


def test_each_mode_keeps_less_than_the_one_before():
    none, selective, full = map(saved_bytes, ("none", "selective", "full"))
    assert full < 0.4 * selective
    assert selective < 0.7 * none


def image_run(mode):
    batches = models.batches(models.image_batch, rows=2)
    return Run(models.ResNet, batches, SGD, config={"shardwise": {"recompute": mode}})


@pytest.mark.parametrize("mode", ["selective", "full"])
def test_running_statistics_count_each_batch_once(mode):
    plain, recomputed = (run.engine(3) for run in map(image_run, ("none", mode)))
    for engine in plain, recomputed:
        image_run(mode).step(engine, 0)
    assert_equal(dict(recomputed.named_buffers()), dict(plain.named_buffers()))
    assert_equal(describe_engine(recomputed), describe_engine(plain))


class Editing(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(7, 9), nn.Linear(9, 7)

    def forward(self, x):
        return self.down(self.up(x).mul_(3).sin())


def test_a_product_may_be_edited_in_place_and_a_graph_may_serve_twice():
    plain, x = models.seeded(lambda: nn.Sequential(Editing(), Editing(), Editing())), torch.randn(2, 7)
    engine = engine_of(copy.deepcopy(plain), 3, recompute="selective")
    for model in plain, engine:
        loss = model(x).square().sum()
        loss.backward(retain_graph=True)
        loss.backward()
    assert_equal([each.grad.clone() for each in engine.parameters()], [each.grad for each in plain.parameters()])


def test_rows_of_many_lengths_compile_twice_in_all():
    with watching() as (said, graphs):
        engine = engine_of(models.seeded(models.llama, num_hidden_layers=3), 3, compile=True)
        for length in (5, 9, 17, 6):
            engine.backward(engine(**models.token_batch(2, length)).loss)
            engine.step()
    assert (said, len(graphs)) == ([], 2)


class Printing(nn.Linear):
    def forward(self, x):
        print(end="")
        return super().forward(x)


def printing():
    model = models.MLP()
    model.layers = nn.Sequential(Printing(7, 7), Printing(7, 7), Printing(7, 3))
    return model


def test_a_block_that_cannot_compile_says_why_once_and_runs():
    keys = {"compile": True, "recompute": "full"}
    (line,), graphs = check(Run(printing, models.batches(models.vector_batch), SGD, config={"shardwise": keys}), 2, 3)
    assert line.startswith("Printing runs eagerly, as it cannot be compiled whole: ")
    assert graphs == 0


def test_the_models_own_error_is_not_taken_for_the_compilers():
    with watching() as (said, _):
        engine = engine_of(models.seeded(lambda: nn.Sequential(Editing(), Editing(), Editing())), compile=True)
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            engine(torch.randn(2, 5))
    assert said == []


def test_a_hook_that_is_added_later_runs():
    with watching() as (said, _):
        engine, seen = (
            engine_of(models.seeded(lambda: nn.Sequential(Editing(), Editing(), Editing())), compile=True),
            [],
        )
        engine(torch.randn(2, 7))
        engine.module[1].up.register_forward_hook(lambda *_: seen.append(1))
        engine(torch.randn(2, 7))
    assert (seen, len(said)) == ([1], 1)


def test_generating_copying_and_curvature_are_as_without():
    plain, batch = models.seeded(models.llama), models.token_batch(2, 5)
    with watching() as (said, graphs):
        engine = engine_of(copy.deepcopy(plain), compile=True, recompute="full", fused_loss=True)
        options = {"max_new_tokens": 4, "do_sample": False}
        assert engine.generate(batch["input_ids"], **options).equal(plain.generate(batch["input_ids"], **options))
        assert_equal(copy.deepcopy(engine.module)(**batch).logits, plain(**batch).logits)
        found, expected = (
            sw.curvature(each, lambda model: model(**batch).loss, max_iter=3) for each in (engine, plain)
        )
    assert [each.top_eigenvalue for each in found.values()] == pytest.approx(
        [each.top_eigenvalue for each in expected.values()], rel=1e-3
    )
    assert (said, graphs) == ([], [])
