"""Every stage and mesh gives what one process gives on the global batch, and trains on as if nothing had happened."""

import itertools
from functools import partial

import pytest
import torch

import shardwise as sw
from shardwise.policy import find_blocks
from shardwise.train.moq.curvature import LossRecorder
from tests.quant.curvature.support import POINTS, TOKENS, Chain, assert_same, on
from tests.support import models
from tests.support.models import seeded
from tests.support.ranks import run_ranks
from tests.support.training import Run, assert_equal, describe_engine, rows_of
from tests.support.turns import extra

one_kv_head = partial(models.large_vocabulary, num_key_value_heads=1, attention_bias=True)
LLAMA_BLOCKS = ["model.layers.0", "model.embed_tokens"]
ITERATIONS = 3


def checkpointed():
    model = models.llama()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    return model


def measure_within_a_step(run, stage, blocks):
    engine = run.engine(stage)
    batch, (rank, ranks) = run.batches[0], (engine.data_rank, engine.data_size)
    for index in range(2):
        engine.backward(on(rows_of(batch, index * ranks + rank, 2 * ranks))(engine))
        if index == 0:
            results = sw.curvature(engine, on(rows_of(batch, rank, ranks)), blocks, max_iter=ITERATIONS)
        engine.step()
    return results, describe_engine(engine, [engine.get_global_grad_norm()])


def check(world, stage, make_model, blocks=None, tensor_size=1, transport="shm", config=None):
    run = Run(make_model, [TOKENS], accumulation=2, tensor_size=tensor_size, config=config or {})
    expected, trained = sw.curvature(seeded(make_model), on(TOKENS), blocks, max_iter=ITERATIONS), run.reference()
    results = run_ranks(world, measure_within_a_step, run, stage, blocks, transport=transport)
    for measured, state in results:
        assert measured == results[0][0]
        assert_same(measured, expected)
        assert_equal(state, trained)


@pytest.mark.parametrize(
    ("world", "stage", "tensor_size", "make_model", "blocks"),
    [
        extra(3, 0, 1, models.gpt2, None),
        extra(3, 1, 3, one_kv_head, LLAMA_BLOCKS),
        (2, 2, 1, one_kv_head, LLAMA_BLOCKS),
        (4, 3, 2, one_kv_head, LLAMA_BLOCKS),
        (3, 3, 1, checkpointed, None),
    ],
)
def test_meshes(world, stage, tensor_size, make_model, blocks):
    check(world, stage, make_model, blocks, tensor_size)


@pytest.mark.exhaustive
@pytest.mark.parametrize("make_model", [one_kv_head, models.gpt2, models.bert])
@pytest.mark.parametrize(("stage", "mesh"), list(itertools.product(range(4), [(3, 1), (3, 3), (4, 2)])))
def test_all_meshes(stage, mesh, make_model):
    check(mesh[0], stage, make_model, tensor_size=mesh[1], transport="deferred")


@pytest.mark.exhaustive
def test_hybrid_sharding():
    run = Run(models.llama, [TOKENS], config={"zero_optimization": {"stage": 3, "mics_shard_size": 2}})
    for results in run_ranks(4, measure, run, 3):
        assert_same(results, sw.curvature(seeded(models.llama), on(TOKENS), max_iter=ITERATIONS))


def measure(run, stage):
    engine = run.engine(stage)
    return sw.curvature(engine, on(rows_of(run.batches[0], engine.data_rank, engine.data_size)), max_iter=ITERATIONS)


@pytest.mark.parametrize(("precision", "stage"), [("fp16", 3), ("bf16", 1)])
def test_half_precision_and_loss_scaling(precision, stage):
    run = Run(models.llama, [TOKENS], config={precision: {"enabled": True}})
    expected = sw.curvature(seeded(models.llama), on(TOKENS), max_iter=ITERATIONS)
    for results in run_ranks(2, measure, run, stage):
        assert_same(results, expected, rel=0.05)


def skipping(model, rank):
    """Each rank leaves out another layer."""
    x = rows_of(POINTS, rank, 2)["x"]
    for layer in (model.layers[rank], model.layers[2]):
        x = layer(x)
    return x.square().mean()


def measure_on_other_paths():
    engine = Run(Chain, [POINTS]).engine(3)
    return sw.curvature(engine, partial(skipping, rank=engine.data_rank), max_iter=ITERATIONS)


@pytest.mark.parametrize("transport", ["shm", extra("gloo"), "packed"])  # "deferred" needs all ranks to wait at once
def test_ranks_may_take_different_paths(transport):
    expected = sw.curvature(seeded(Chain), lambda m: (skipping(m, 0) + skipping(m, 1)) / 2, max_iter=ITERATIONS)
    for results in run_ranks(2, measure_on_other_paths, transport=transport):
        assert_same(results, expected)


def misuse():
    engine = Run(Chain, [POINTS]).engine(3)
    with pytest.raises(sw.UsageError, match="Pass the engine"):
        sw.curvature(engine.module, on(POINTS))
    with pytest.raises(sw.RankError, match="different calls"):
        sw.curvature(engine, on(POINTS), [f"layers.{engine.global_rank}"])
    with pytest.raises(sw.ShardwiseError, match=r"On rank 1.*ZeroDivisionError"):
        sw.curvature(engine, lambda model: model(**POINTS) * (1 / (1 - engine.global_rank)))
    return sw.curvature(engine, on(POINTS), max_iter=ITERATIONS)


def test_a_mistake_on_one_rank_is_raised_on_all_and_harms_nothing():
    for results in run_ranks(2, misuse):
        assert_same(results, sw.curvature(seeded(Chain), on(POINTS), max_iter=ITERATIONS))


def record_a_step(run, stage):
    engine = run.engine(stage)
    recorder, parts = LossRecorder(engine.zero, engine.module), engine.data_size * run.accumulation
    for index in range(run.accumulation):
        with recorder.recording():
            loss = on(rows_of(TOKENS, index * engine.data_size + engine.data_rank, parts))(engine)
        recorder.add(loss, 1 / run.accumulation)
        engine.backward(loss, retain_graph=True)
        if engine.is_gradient_accumulation_boundary():
            with torch.no_grad():
                values = recorder.top_eigenvalues(find_blocks(engine.module), 1e-2, ITERATIONS)
        engine.step()
    return values, describe_engine(engine, [engine.get_global_grad_norm()])


@pytest.mark.parametrize(
    ("world", "stage", "tensor_size", "accumulation", "make_model"),
    [(2, 1, 1, 3, checkpointed), (4, 3, 2, 2, one_kv_head), extra(3, 3, 1, 1, one_kv_head)],
)
def test_a_recorded_step_measures_the_global_batch_and_trains_as_usual(
    world, stage, tensor_size, accumulation, make_model
):
    run = Run(make_model, [TOKENS], accumulation=accumulation, tensor_size=tensor_size)
    expected = sw.curvature(seeded(make_model), on(TOKENS), max_iter=ITERATIONS, mean=False)
    for values, state in run_ranks(world, record_a_step, run, stage):
        assert values == pytest.approx({name: each.top_eigenvalue for name, each in expected.items()}, rel=1e-4)
        assert_equal(state, run.reference())
