"""With `fused_loss`, whole logits exist only if the script reads them, and then they are the plain ones."""

import copy
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import shardwise as sw
from shardwise.nn import fused_loss
from shardwise.nn.lazy_head import HeadOutput
from tests.nn.test_logits import APART, GATHERED, SIZE
from tests.support import models
from tests.support.ranks import run_ranks
from tests.support.training import SGD, assert_equal
from tests.train.passes.support import MODELS

FUSED = ("mean", "sum", "another ignored", "all ignored", "module", "shifted", "masked", "large")


def pair(make, stage=0, **config):
    plain = models.seeded(make)
    config |= {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": stage}, "gradient_clipping": 0}
    model, config["shardwise"] = copy.deepcopy(plain), {"fused_loss": True}
    return plain, sw.initialize(model=model, optimizer=SGD(model.parameters()), config=config)[0]


def never_whole():
    return patch.object(HeadOutput, "whole", side_effect=AssertionError("the logits were made"))


def gradients(model):
    return [param.grad.clone() for param in model.parameters()]


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.lm_head = nn.Linear(5, SIZE)

    def forward(self, x):
        return self.lm_head(x.sin())


@pytest.mark.parametrize("name", APART | GATHERED)
def test_any_use_of_the_logits(name):
    use, results = (APART | GATHERED)[name], []
    for model in pair(Head):
        x = models.seeded(torch.randn, 2, 3, 5).requires_grad_()
        with (
            patch.object(fused_loss, "CPU_CHUNK_LOGITS", 2 * SIZE),
            never_whole() if name in FUSED else torch.enable_grad(),
        ):
            value = use(model(x))
            (value * models.seeded(torch.randn, value.shape)).sum().backward()
        results.append([value, x.grad, *gradients(model)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_a_models_own_loss_makes_no_logits(name):
    batch, items = models.token_batch(2, 9), {} if name in ("bert", "t5") else {"num_items_in_batch": torch.tensor(5)}
    plain, engine = pair(MODELS[name], 3)
    with never_whole():
        loss = engine(**batch, **items).loss
        engine.backward(loss)
    assert_equal(loss, plain(**batch, **items).loss)


def read_after_the_update(stage, tensor_size):
    plain, engine = pair(models.large_vocabulary, stage, tensor_parallel={"autotp_size": tensor_size})
    output = engine(**(batch := models.seeded(models.token_batch, 2, 5)))
    engine.backward(output.loss)
    engine.step()
    engine(**batch)
    if engine.data_rank == 0:  # with no help from the other data ranks
        assert_equal(output.logits.detach(), plain(**batch).logits.detach())
    torch.distributed.barrier()


@pytest.mark.parametrize(("stage", "tensor_size"), [(1, 1), (3, 1), (3, 2)])
def test_logits_that_are_read_after_the_update_are_those_of_their_pass(stage, tensor_size):
    run_ranks(2, read_after_the_update, stage, tensor_size, timeout=30)


def test_a_second_derivative_and_a_second_backward_pass():
    results = []
    for model in pair(Head):
        x = models.seeded(torch.randn, 6, 5).requires_grad_()
        loss = cross_entropy(model(x), torch.tensor([0, 1, 2, -100, 4, 5]))
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        (loss + slope.square().sum()).backward()
        results.append([x.grad, *gradients(model)])
    assert_equal(*results)


@pytest.mark.parametrize(
    "config",
    [
        {"bf16": {"enabled": True}},
        {"torch_autocast": {"enabled": True}},
        {"fp16": {"enabled": True, "initial_scale_power": 8}},
    ],
)
def test_in_16_bits(config):
    plain, engine = pair(models.large_vocabulary, 3, **config)
    (expected := plain(**(batch := models.token_batch(2, 9))).loss).backward()
    with never_whole():
        engine.backward(loss := engine(**batch).loss)
    assert loss.item() == pytest.approx(expected.item(), rel=5e-3)
    found, expected = (model.lm_head.weight.grad.float().clone() for model in (engine, plain))
    assert (found - expected).norm() < 0.03 * expected.norm()


def test_what_would_differ_is_refused():
    engine, x = pair(Head)[1], torch.randn(6, 5)
    with pytest.raises(IndexError, match="outside the vocabulary"):
        cross_entropy(engine(x), torch.full((6,), SIZE))
    cross_entropy(logits := engine(x), torch.arange(6))
    with pytest.raises(sw.UsageError, match="get no gradient from it"):
        logits.retain_grad()
    with torch.no_grad():
        engine.lm_head.weight.mul_(2)
    with pytest.raises(sw.UsageError, match="edited in place"):
        logits.sum()
