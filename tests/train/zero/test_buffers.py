"""After an update all ranks have the buffers that are saved, as under DDP."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from shardwise.comm import get_mesh
from tests.support.models import MLP, ResNet, batches, image_batch, seeded, vector_batch
from tests.support.ranks import run_ranks
from tests.support.training import SGD, Run, assert_equal, assert_identical, rows_of


class Average(nn.Module):
    """Changes its buffer in one of the ways that a layer can, and on the last rank alone if asked to."""

    def __init__(self, way):
        super().__init__()
        self.way = way
        self.register_buffer("mean", torch.zeros(7, dtype=torch.float64))
        self.register_buffer("flags", torch.ones(3, dtype=torch.bool))
        self.register_buffer("own", torch.zeros(()), persistent=False)

    def forward(self, x):
        self.own += x.sum()
        if self.way == "assigned":
            self.mean = self.mean + x.mean(0)
        elif self.way == "in place" or dist.get_rank() == 1:
            self.mean += x.mean(0)
        return x


class Untraced(Average):
    def forward(self, x):
        self.mean.data.add_(x.mean(0))
        return x


def train_resnet(run, stage):
    engine = run.engine(stage)
    for step in range(len(run.batches)):
        run.step(engine, step)
    return dict(engine.module.named_buffers())


@pytest.mark.parametrize(("stage", "transport"), [(0, "gloo"), (3, "shm")])
def test_every_rank_has_the_batch_norm_statistics_that_ddp_gives(stage, transport):
    run, model = Run(ResNet, batches(image_batch), SGD), seeded(ResNet)
    optimizer = SGD(model.parameters())
    for batch in run.batches:
        (model(**rows_of(batch, 0, 2)) / 2).backward()
        others = {name: buffer.clone() for name, buffer in model.named_buffers()}
        (torch.func.functional_call(model, others, (), rows_of(batch, 1, 2)) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    first, second = run_ranks(2, train_resnet, run, stage, transport=transport)
    assert_identical(first, second)
    assert_equal(first, dict(model.named_buffers()))


def train_averages():
    run, model = Run(MLP, batches(vector_batch, steps=2)), seeded(MLP)
    layers = [Average("assigned"), Average("in place"), Untraced(""), Average("last rank")]
    model.averages = nn.Sequential(*layers)
    run.compute_loss = lambda engine, rows, *_: engine(model.averages(rows["x"]), rows["y"])
    engine = run.engine(2, model)
    run.step(engine, 0), run.step(engine, 1)
    expected = sum(rows_of(batch, 0, 2)["x"].mean(0).double() for batch in run.batches)
    assert_equal([layer.mean for layer in layers], [expected, expected, expected, expected * 0])
    return float(layers[0].own)


def test_any_way_of_writing_counts_and_other_buffers_stay_each_ranks_own():
    first, second = run_ranks(2, train_averages)
    assert first != second


def exchanges_in_a_step(with_buffer):
    run, model = Run(MLP, batches(vector_batch, steps=2)), seeded(MLP)
    if with_buffer:
        model.register_buffer("mask", torch.ones(5, 5))
    engine, lockstep = run.engine(2, model), get_mesh().lockstep
    run.step(engine, 0)
    with mock.patch.object(lockstep, "_exchange", wraps=lockstep._exchange) as exchange:
        run.step(engine, 1)
    return exchange.call_count


def test_buffers_that_never_change_cost_no_exchange():
    assert run_ranks(2, exchanges_in_a_step, True) == run_ranks(2, exchanges_in_a_step, False)
