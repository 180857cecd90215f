"""Faults that users of sharded training have met, each as a small run with a known right result."""

import logging
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from tests.support import models
from tests.support.models import MLP, seeded
from tests.support.ranks import run_ranks
from tests.support.training import ADAMW, SGD, Run, assert_equal, assert_identical, describe_engine, rows_of
from tests.support.turns import in_turns

every_stage = pytest.mark.parametrize("stage", [0, 1, 2, 3])
VECTORS = models.batches(models.vector_batch, rows=24)


@every_stage
def test_accumulation_loses_no_micro_batch(stage):
    Run(MLP, VECTORS, accumulation=4, clipping=0.1).check(2, stage)


def train_with_manual_accumulation(run, stage, plain_backward):
    engine, norms = run.engine(stage), []
    for batch in run.batches:
        for micro_step in range(4):
            loss = engine(**rows_of(batch, 2 * micro_step + engine.global_rank, 8))
            if plain_backward:
                loss.backward()
                engine.step()
            else:
                engine.backward(loss / 4)
        if not plain_backward:
            engine.step()
        norms.append(engine.get_global_grad_norm())
    return describe_engine(engine, norms)


@every_stage
@pytest.mark.parametrize(("accumulation", "plain_backward"), [(1, False), (4, True)])
def test_several_backward_calls_add_up(stage, accumulation, plain_backward):
    run = Run(MLP, VECTORS, clipping=0.1, accumulation=accumulation)
    for result in run_ranks(2, train_with_manual_accumulation, run, stage, plain_backward):
        assert_equal(result, run.reference())


class Routed(nn.Module):
    """A trunk, and then whichever heads the caller names."""

    def __init__(self):
        super().__init__()
        self.trunk = nn.Linear(7, 3)
        self.heads = nn.ModuleList(nn.Linear(3, 3) for _ in range(5))

    def forward(self, x, y, route):
        x = self.trunk(x)
        for head in route:
            x = self.heads[head](x.tanh())
        return nn.functional.mse_loss(x, y)


def follow(routes, model, batch, step, rank):
    return model(**batch, route=routes[step % len(routes)][rank])


@pytest.mark.parametrize(("stage", "transport"), list(in_turns([2, 3, 1, 0], ["shm", "gloo", "packed"])))
@pytest.mark.parametrize(
    "routes",
    [
        pytest.param([([0], [0, 0, 0])], id="one head, once or three times"),
        pytest.param([([0], [1])], id="a head for each rank"),
        pytest.param([([0, 1, 2, 3], [3, 2, 1, 0]), ([], [4, 1])], id="other orders and no head"),
    ],
)
def test_ranks_may_take_different_paths(stage, transport, routes):
    Run(Routed, VECTORS, compute_loss=partial(follow, routes), in_turn=True, accumulation=2).check(2, stage, transport)


@pytest.mark.parametrize(("seed", "stage", "transport"), list(in_turns(range(4), [2, 3], ["gloo", "shm"])))
def test_random_paths(stage, transport, seed):
    torch.manual_seed(seed)
    routes = [[torch.randint(5, (torch.randint(7, ()),)).tolist() for _ in range(3)] for _ in range(3)]
    Run(Routed, VECTORS, SGD, compute_loss=partial(follow, routes), in_turn=True).check(3, stage, transport)


@every_stage
@pytest.mark.parametrize("make_optimizer", [ADAMW, SGD])
def test_a_layer_with_no_gradient_is_neither_decayed_nor_stepped(stage, make_optimizer):
    odd_steps_only = partial(follow, [([], []), ([1], [1])])
    Run(Routed, VECTORS, make_optimizer, compute_loss=odd_steps_only).check(2, stage, "deferred")


class FrozenNorms(nn.Module):
    def __init__(self, reentrant, inside_blocks):
        super().__init__()
        self.blocks = nn.ModuleList(Normed(reentrant if inside_blocks else None) for _ in range(2))
        self.reentrant = None if inside_blocks else reentrant

    def forward(self, x, y):
        x = x.clone().requires_grad_()
        for block in self.blocks:
            x = maybe_checkpoint(block, x, self.reentrant)
        return nn.functional.mse_loss(x[:, :3], y)


class Normed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.norm, self.linear, self.reentrant = nn.LayerNorm(7).requires_grad_(False), nn.Linear(7, 7), reentrant
        nn.init.normal_(self.norm.weight)

    def forward(self, x):
        return maybe_checkpoint(lambda x: self.linear(self.norm(x)).tanh(), x, self.reentrant)


def maybe_checkpoint(function, x, reentrant):
    return function(x) if reentrant is None else checkpoint(function, x, use_reentrant=reentrant)


@every_stage
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("inside_blocks", [True, False])
def test_frozen_weights_with_activation_checkpointing(stage, reentrant, inside_blocks):
    Run(partial(FrozenNorms, reentrant, inside_blocks), VECTORS).check(2, stage, "deferred")


def checkpointed_llama(reentrant):
    model = models.llama(num_hidden_layers=4)
    model.activation_checkpointing_enable(activation_checkpointing_kwargs={"use_reentrant": reentrant})
    return model


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("reentrant", [True, False])
def test_transformers_gradient_checkpointing(stage, reentrant):
    Run(partial(checkpointed_llama, reentrant), models.batches(models.token_batch)).check(3, stage, "deferred")


def train_two_models(stage):
    """With no stage, in plain PyTorch."""
    pair = [seeded(MLP, seed=seed).layers for seed in (0, 1)]
    steppers, rank, world = [ADAMW(model.parameters()) for model in pair], 0, 1
    if stage is not None:
        config = {"train_batch_size": 24, "gradient_clipping": 0, "zero_optimization": {"stage": stage}}
        pair = steppers = [sw.initialize(None, *both, config=config)[0] for both in zip(pair, steppers, strict=True)]
        rank, world = pair[0].global_rank, 2
    for batch in VECTORS:
        rows = rows_of(batch, rank, world)
        loss = nn.functional.mse_loss(pair[0](rows["x"]) + pair[1](rows["x"]), rows["y"])
        loss.backward() if stage is None else pair[0].backward(loss)
        for stepper in steppers:
            stepper.step()
            stepper.zero_grad()
    return [param.detach().clone().numpy() for model in pair for param in model.parameters()]


@every_stage
def test_two_models_in_one_loss(stage):
    for result in run_ranks(2, train_two_models, stage, transport="deferred"):
        assert_equal(result, train_two_models(None))


class Matrix(nn.Linear):
    def __init__(self):
        super().__init__(7, 13, bias=False)

    def forward(self, x, y):
        return nn.functional.mse_loss(super().forward(x)[:, -3:], y)


class NormalizedSGD(torch.optim.Optimizer):
    def __init__(self, params, lr=0.1, per_tensor=True):
        super().__init__(params, {"lr": lr, "per_tensor": per_tensor})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                p -= group["lr"] * p.grad / (p.grad.norm() if group["per_tensor"] else p.grad.abs() + 1)


def refused_at_setup(run, stage):
    model = seeded(run.make_model)
    with pytest.raises(sw.ConfigError, match=r"updates a matrix as a whole.*stage 0"):
        run.engine(stage, model)
    assert_identical(model.state_dict(), seeded(run.make_model).state_dict())


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("kind", [torch.optim.Muon, torch.optim.Adafactor, NormalizedSGD])
def test_a_whole_matrix_optimizer_is_refused_on_shards(stage, kind):
    run_ranks(2, refused_at_setup, Run(Matrix, VECTORS, kind, config={"zero_allow_untested_optimizer": True}), stage)


def test_a_whole_matrix_optimizer_works_at_stage_0():
    Run(Matrix, VECTORS, NormalizedSGD).check(2, 0)
    Run(Matrix, VECTORS, torch.optim.Adafactor).check(2, 0)


def test_an_unknown_elementwise_optimizer_works_on_shards():
    Run(MLP, VECTORS, partial(NormalizedSGD, per_tensor=False)).check(2, 3)


def train_through_a_bad_gradient(stage, precision, bad):
    precisions = {"fp16": {"fp16": {"enabled": True, "initial_scale_power": 4, "hysteresis": 1}}}
    precisions["bf16"] = {"bf16": {"enabled": True}}
    schedule = {"type": "WarmupLR", "params": {"warmup_min_lr": 0.001, "warmup_num_steps": 9}}
    run = Run(MLP, VECTORS, config={"scheduler": schedule, **precisions.get(precision, {})})
    engine, records = run.engine(stage), []
    run.step(engine, 0)
    before = describe_engine(engine), engine.get_lr(), engine.lr_scheduler.state_dict()

    def spoil(grad):
        grad = grad.clone()
        grad[0, 0] = bad  # in rank 0's rows
        return grad if engine.global_rank == 1 else None

    logger, handler = logging.getLogger("shardwise"), logging.Handler()
    handler.emit = records.append
    logger.addHandler(handler)
    with engine.module.layers[0].weight.register_hook(spoil):
        run.step(engine, 1)
    logger.removeHandler(handler)
    assert_identical((describe_engine(engine), engine.get_lr(), engine.lr_scheduler.state_dict()), before)
    assert (engine.global_steps, engine.skipped_steps, engine.was_step_applied()) == (2, 1, False)
    assert engine.optimizer.overflow
    assert engine.optimizer.loss_scale == (8 if precision == "fp16" else 1)
    assert engine.global_rank > 0 or "Skipped step 2" in records[0].getMessage()
    assert 0 < run.step(engine, 2) < 10
    assert engine.was_step_applied()


@pytest.mark.parametrize(("stage", "bad"), list(in_turns(range(4), [torch.inf, torch.nan])))
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_non_finite_gradient_on_one_rank_skips_the_step_on_all(stage, precision, bad):
    run_ranks(2, train_through_a_bad_gradient, stage, precision, bad)
