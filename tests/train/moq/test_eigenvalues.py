import math
from unittest.mock import patch

import pytest
import torch
from torch import nn

from shardwise.train.moq.curvature import ShardedWeights
from tests.support.models import llama
from tests.support.ranks import run_ranks
from tests.support.training import SGD, assert_equal
from tests.train.moq.support import first, masters, run_of

CURVATURES = [10.0, -6.0, 3.0, 1.0, 0.0]  # so the stretches are 5, 3, 2, 1 and, for a zero, 5


class Bowls(nn.Module):
    """Each block's Hessian is its curvature times the batch's mean, times a matrix whose top eigenvalue is 1."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(3, 2, bias=False) for _ in CURVATURES)
        self.outside = nn.Linear(3, 2)

    def forward(self, x):
        probe = torch.diag(torch.tensor([1.0, 0.5, 0.25]))
        terms = (
            curvature * layer(probe).square().sum() for curvature, layer in zip(CURVATURES, self.layers, strict=True)
        )
        return sum(terms) * x.mean() / 2 + self.outside(probe).sum()


def ones(rows):
    return {"x": torch.ones(rows)}


def drops(run, stage):
    """The updates after which each weight lost a bit."""
    engine, found = run.engine(stage), {}
    for step in range(len(run.batches)):
        before = engine.quantization_bits()
        run.step(engine, step)
        for name, bits in engine.quantization_bits().items():
            found.setdefault(name, []).extend([step + 1] * (bits != before[name]))
    return list(found.values())


def bowls(steps=20, target=6, accumulation=2, **eigenvalue):
    config = first(8, target, period=2, eigenvalue={"enabled": True, "tol": 1e-4, **eigenvalue})
    return run_of(config, Bowls, steps, ones, accumulation=accumulation)


def expected(stretches):
    return [[1, 2 * 2 * stretch - 1] for stretch in stretches]  # with no offset, the count is ahead by one


@pytest.mark.parametrize("stage", [1, 3])
def test_sharp_blocks_keep_their_bits_longer(stage):
    assert run_ranks(2, drops, bowls(), stage) == [expected([5, 3, 2, 1, 5, 1])] * 2


def test_only_the_named_blocks_count():
    assert drops(bowls(layer_name="layers", layer_num=2), 0) == expected([5, 3, 1, 1, 1, 1])


def test_it_measures_only_when_a_period_is_set_and_at_most_so_often(caplog):
    for resolution, updates in ((1, [1, 3, 7, 11]), (5, [1, 7])):
        caplog.clear()
        drops(bowls(12, 5, verbose=True, gas_boundary_resolution=resolution), 0)
        assert [message.split(":")[0] for message in caplog.messages] == [f"MoQ, update {n}" for n in updates]
    assert "layers.0 10, layers.1 -6, layers.2 3, layers.3 1, layers.4 0" in caplog.messages[0]


def test_a_step_that_overflows_is_measured_again_and_a_resume_keeps_the_periods(tmp_path):
    run = bowls(steps=21)
    run.batches[0]["x"][0] = math.inf
    assert drops(run, 2) == [[first + 1, second + 1] for first, second in expected([5, 3, 2, 1, 5, 1])]
    engine, other = run.engine(2), run.engine(3)
    for step in range(3):
        run.step(engine, step)
    engine.save_checkpoint(tmp_path)
    other.load_checkpoint(tmp_path)
    for step in range(3, 9):
        run.step(other, step)
    assert list(other.quantization_bits().values()) == [7, 7, 6, 6, 7, 6]


def test_a_loss_that_bypasses_the_engine_is_reported(caplog):
    engine = bowls(accumulation=1).engine(0)
    engine(**ones(2)).backward()
    engine.step()
    assert "found no curvature" in caplog.text


def sharpness_after_a_step(stage, tensor_size, config=None, recompute=False):
    def make_model():
        model = llama(num_hidden_layers=3)
        if recompute:
            model.activation_checkpointing_enable()
        return model

    results = []
    for eigenvalue in ({"enabled": True, "tol": 1e-3}, {}):
        moq = first(8, 4, period=2, eigenvalue=eigenvalue) | (config or {})
        run = run_of(moq, make_model, 1, tensor_size=tensor_size, make_optimizer=SGD)
        run.step(engine := run.engine(stage), 0)
        assert engine.module.config._attn_implementation == "sdpa"
        results.append((engine.moq.schedule.sharpness, masters(engine)))
    if config is None:
        assert_equal(results[0][1], results[1][1])  # measuring leaves the update as it is
    return results[0][0]


@pytest.mark.parametrize(
    ("world", "stage", "tensor_size", "options", "tolerance"),
    [
        (2, 3, 1, {}, 0.01),
        pytest.param(2, 3, 1, {"recompute": True}, 0.01, marks=pytest.mark.exhaustive),
        pytest.param(4, 2, 2, {}, 0.01, marks=pytest.mark.exhaustive),
        pytest.param(2, 3, 1, {"config": {"bf16": {"enabled": True}}}, 0.1, marks=pytest.mark.exhaustive),
        pytest.param(
            2, 1, 1, {"config": {"fp16": {"enabled": True, "loss_scale": 64}}}, 0.05, marks=pytest.mark.exhaustive
        ),
    ],
)
def test_a_transformer_with_fused_attention_on_any_mesh(world, stage, tensor_size, options, tolerance):
    alone = sharpness_after_a_step(0, 1)
    assert min(alone.values()) < 0.9 < max(alone.values()) == 1
    found = run_ranks(world, sharpness_after_a_step, stage, tensor_size, **options)[0]
    assert found == pytest.approx(alone, rel=tolerance)


def average_once():
    engine = run_of(first(8, 4, period=2), llama, 1).engine(1)
    holder, shards = ShardedWeights(engine.zero), engine.zero.mesh.param_groups.shards
    weights = [holder._describe(param) for param in engine.module.parameters()]
    sizes = [weight.param.numel() for weight in weights]
    vector = torch.arange(sum(sizes)) + 2.0 * engine.global_rank
    with patch.object(shards, "all_reduce", wraps=shards.all_reduce) as all_reduce:
        holder.average(vector, dict(zip(weights, vector.split(sizes), strict=True)))
    return all_reduce.call_count, vector.equal(torch.arange(sum(sizes)) + 1.0)


def test_a_product_is_averaged_in_one_all_reduce():
    assert run_ranks(2, average_once) == [(1, True)] * 2
