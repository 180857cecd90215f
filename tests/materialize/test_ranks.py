"""Ranks that build a model on meta with seeds of their own still get one model."""

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw
from tests.support.ranks import run_ranks
from tests.support.training import assert_identical


def drawn(seed):
    numbers, model = np.random.default_rng(seed), nn.Linear(5, 3)
    model.weight.data.copy_(torch.from_numpy(numbers.normal(size=(3, 5))))
    nn.init.constant_(model.bias, numbers.normal())
    model.gain = nn.Parameter(torch.randn(7, generator=torch.Generator().manual_seed(seed)))
    return model


def build_with_own_seed(stage):
    with sw.OnDevice(torch.float32):
        model = drawn(dist.get_rank())
    sw.initialize(model=model, config={"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": stage}})
    return {name: param.detach().clone() for name, param in model.named_parameters()}


def test_numbers_from_numpy_or_an_own_generator_are_rank_0s():
    for stage in (0, 3):
        assert_identical(run_ranks(2, build_with_own_seed, stage), [dict(drawn(0).state_dict())] * 2)
