"""The Fisher measure, against the explicit matrix's trace."""

from functools import partial

import pytest
import torch
from torch import nn

import shardwise as sw
from tests.parallel.support import FAMILIES
from tests.support import models
from tests.support.models import seeded
from tests.support.ranks import run_ranks
from tests.support.training import Run, assert_equal, describe_engine, rows_of
from tests.support.turns import extra
from tests.train.moq.support import first, run_of
from tests.train.moq.test_eigenvalues import drops

TOKENS = seeded(models.token_batch, 2, 2, seed=1)
one_kv_head = partial(models.llama, num_key_value_heads=1)


def logits_on(batch):
    return lambda model: model(input_ids=batch["input_ids"]).logits


def exact(model, names):
    """For each token and each class, its probability times the squared gradient of its logarithm."""
    blocks = {name: list(model.get_submodule(name).parameters()) for name in names}
    params = [param for block in blocks.values() for param in block]
    log_chances, traces = logits_on(TOKENS)(model).log_softmax(-1).flatten(0, 1), dict.fromkeys(params, 0.0)
    for each in log_chances.flatten():
        for param, gradient in zip(params, torch.autograd.grad(each, params, retain_graph=True), strict=True):
            traces[param] += float(each.detach().exp() * gradient.square().sum()) / len(log_chances)
    return {name: sum(map(traces.get, block)) / sum(map(torch.numel, block)) for name, block in blocks.items()}


def measure_and_train(run, stage, names):
    engine = run.engine(stage)
    own = rows_of(TOKENS, engine.data_rank, engine.data_size)
    found = sw.curvature(engine, logits_on(own), names, measure="fisher", probes=48)
    return found, describe_engine(engine, [run.step(engine, 0)])


@pytest.mark.parametrize(
    ("make_model", "ranks", "stage", "mesh"),
    [
        (one_kv_head, 2, 3, {}),
        extra(one_kv_head, 1, 0, {}),
        extra(one_kv_head, 4, 3, {"tensor_size": 2}),
        extra(FAMILIES["mixtral"], 2, 1, {"expert_size": 2}),
        extra(one_kv_head, 2, 2, {"sequence_size": 2}),
        extra(FAMILIES["mixtral"], 2, 3, {"sequence_size": 2, "expert_size": 2}),
    ],
)
def test_it_estimates_the_mean_eigenvalue_and_leaves_training_alone(make_model, ranks, stage, mesh):
    names = ["model.layers.0", "model.layers.1", "model.embed_tokens"]  # Llama's last is tied, so it has two uses
    run, expected = Run(make_model, [TOKENS], in_turn=True, **mesh), exact(seeded(make_model), names)
    results = run_ranks(ranks, measure_and_train, run, stage, names)
    for found, state in results:
        assert found == results[0][0]
        assert_equal(state, run.reference(ranks // mesh.get("tensor_size", mesh.get("sequence_size", 1))))
    for name, each in found.items():
        assert each.top_eigenvalue is None
        assert each.standard_error < 0.15 * expected[name]
        assert each.mean_eigenvalue == pytest.approx(expected[name], abs=3.5 * each.standard_error)


@pytest.mark.parametrize(
    ("loss_fn", "options", "message"),
    [
        (lambda model: model(**TOKENS).loss, {"measure": "fisher"}, "must return the logits"),
        (lambda model: model(**TOKENS).logits.detach(), {"measure": "fisher"}, "no graph"),
        (logits_on(TOKENS), {"measure": "fisher", "top": True}, "only the mean"),
        (logits_on(TOKENS), {"measure": "Fischer"}, "'hessian' or 'fisher'"),
    ],
)
def test_bad_requests(loss_fn, options, message):
    with pytest.raises(sw.ShardwiseError, match=message):
        sw.curvature(models.llama(), loss_fn, **options)


class Gains(nn.Module):
    """An output that is no distribution is a Gaussian's mean, so a block's Fisher matrix is its gain squared."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(1, 2, bias=False) for _ in range(4))

    def forward(self, x):
        gains = (1e-4, 0.8e-4, 0.6e-4, 0.1e-4)  # far below `stability`
        return torch.cat([gain * layer(x) for gain, layer in zip(gains, self.layers, strict=True)], -1)


def summed(model, batch, *_):
    return model(**batch).sum()


def ones(rows):
    return {"x": torch.ones(rows, 1)}


@pytest.mark.parametrize("stage", [3, extra(1)])
def test_moq_keeps_the_bits_of_a_sensitive_block_longer(stage):
    config = first(8, 6, period=2, eigenvalue={"enabled": True, "measure": "fisher"})
    run = run_of(config, Gains, 20, ones, accumulation=2, compute_loss=summed)
    run.batches = [ones(4)] * 20  # a row in each micro-batch
    assert run_ranks(2, drops, run, stage) == [[[1, 4 * stretch - 1] for stretch in (5, 3, 2, 1)]] * 2
