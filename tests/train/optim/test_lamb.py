"""Lamb and Adam without bias correction, on any mesh, against their rules written out on whole tensors."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from shardwise.ops.adam import FusedAdam
from shardwise.ops.lamb import FusedLamb

import shardwise as sw
from tests.support import models
from tests.support.ranks import run_ranks
from tests.support.training import Run, assert_equal, describe_engine
from tests.support.turns import extra

OPTIONS = {"lr": 0.02, "betas": (0.8, 0.95), "eps": 1e-3, "weight_decay": 0.1}
LAMB = partial(FusedLamb, **OPTIONS, max_coeff=0.9, min_coeff=0.2)
UNCORRECTED = partial(FusedAdam, **OPTIONS, bias_correction=False)


class ByTheRule(torch.optim.Optimizer):
    def __init__(self, params, is_lamb):
        super().__init__(params, {"is_lamb": is_lamb})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            state = self.state[p] or {"step": torch.zeros(()), "exp_avg": 0, "exp_avg_sq": 0}
            t = state["step"] + 1
            m, v = 0.8 * state["exp_avg"] + 0.2 * p.grad, 0.95 * state["exp_avg_sq"] + 0.05 * p.grad**2
            update, self.state[p] = m / (v.sqrt() + 1e-3) + 0.1 * p, {"step": t, "exp_avg": m, "exp_avg_sq": v}
            if self.defaults["is_lamb"]:
                trust = (p.norm() / update.norm()).clamp(0.2, 0.9) if p.any() and update.any() else 1
                update = update * trust * (1 - 0.95**t).sqrt() / (1 - 0.8**t)
            p -= 0.02 * update


RUN = Run(models.llama, models.batches(models.token_batch), clipping=0.5)
OFFLOAD = {"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "nvme", "nvme_path": "/tmp"}}}


def expected(make):
    return replace(RUN, make_optimizer=partial(ByTheRule, is_lamb=make is LAMB)).reference()


@pytest.mark.parametrize("make", [LAMB, UNCORRECTED], ids=["lamb", "adam"])
@pytest.mark.parametrize(
    ("ranks", "stage", "changes"),
    [(2, 0, {}), (3, 3, {}), (4, 1, {"tensor_size": 2}), (2, 3, {"config": OFFLOAD}), extra(2, 2, {"accumulation": 2})],
    ids=str,
)
def test_any_mesh_follows_the_rule(make, ranks, stage, changes):
    for result in run_ranks(ranks, replace(RUN, make_optimizer=make, **changes).train, stage):
        assert_equal(result, expected(make))


@pytest.mark.parametrize("make", [LAMB, UNCORRECTED], ids=["lamb", "adam"])
def test_so_does_the_class_without_an_engine(make):
    assert_equal(replace(RUN, make_optimizer=make).reference(), expected(make))


def from_config(block, folder, steps):
    config = {"train_batch_size": 12, "gradient_clipping": 0.5, "optimizer": block, "zero_optimization": {"stage": 3}}
    engine = sw.initialize(model=models.seeded(RUN.make_model), config=config)[0]
    engine.load_checkpoint(folder) if steps.start else None
    for step in steps:
        RUN.step(engine, step)
    engine.save_checkpoint(folder)
    return describe_engine(engine)["weights"]


@pytest.mark.parametrize(("name", "make"), [("Lamb", LAMB), ("Adam", UNCORRECTED)], ids=["lamb", "adam"])
def test_a_config_names_them_and_they_resume_on_other_ranks(tmp_path, name, make):
    block = {"type": name, "params": make.keywords}
    run_ranks(2, from_config, block, tmp_path, range(1))
    assert_equal(run_ranks(3, from_config, block, tmp_path, range(1, len(RUN.batches)))[0], expected(make)["weights"])
