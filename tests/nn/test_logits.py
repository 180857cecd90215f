"""Logits that are cut by vocabulary behave as whole ones, and a loss gathers none of them."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch.nn.functional import cross_entropy

from shardwise.comm import Group, get_mesh
from shardwise.comm.functional import scatter
from shardwise.layout import TENSOR, Cut, Part
from shardwise.nn.logits import LazyLogits, SplitVocabulary
from tests.support import models
from tests.support.ranks import run_ranks
from tests.support.training import Run, assert_equal

SIZE = 13  # on three ranks: 8, 5 and none
TARGET = torch.tensor([[0, 12, -100], [7, 8, 3]])


def flat_loss(logits, **options):
    return cross_entropy(logits.view(-1, SIZE), TARGET.view(-1), **options)


def edit_then_read_a_view(logits):
    view = logits.view(-1, SIZE)
    logits.mul_(2)
    return cross_entropy(view, TARGET.view(-1))


def edit_then_read_a_copy(logits):
    before = logits * 3
    logits[..., 1] = 0
    return flat_loss(before) + flat_loss(logits)


def edit_a_view(logits):
    logits[:, 1].zero_()
    return flat_loss(logits)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


def peek_without_gradients(logits):
    with torch.inference_mode():
        logits.argmax(-1)
    return flat_loss(logits)


APART = {
    "mean": flat_loss,
    "sum": partial(flat_loss, reduction="sum"),
    "each": partial(flat_loss, reduction="none"),
    "smoothed": partial(flat_loss, label_smoothing=0.2),
    "another ignored": lambda x: cross_entropy(x[1], TARGET[1], ignore_index=8),
    "all ignored": lambda x: cross_entropy(x[1], torch.full((3,), -100), reduction="sum"),
    "module": lambda x: torch.nn.CrossEntropyLoss()(x.flatten(0, 1), TARGET.flatten()),
    "shifted": lambda x: cross_entropy(x[..., :-1, :].contiguous().reshape(-1, x.size(-1)), TARGET[:, 1:].flatten()),
    "masked": lambda x: cross_entropy(x[TARGET >= 0], TARGET[TARGET >= 0]),
    "capped": lambda x: flat_loss(torch.tanh(x.double().to(torch.float32) / 3) * 3),
    "large": lambda x: flat_loss(x * 1000) / 1000,
}
GATHERED = {
    "log_softmax": lambda x: x.log_softmax(-1),
    "one token": lambda x: x[..., 3],
    "a range of tokens": lambda x: x[:, :, 2:9],
    "flattened": lambda x: x.view(-1),
    "classes second": lambda x: cross_entropy(x.transpose(1, 2), TARGET),
    "class weights": partial(flat_loss, weight=torch.arange(1.0, SIZE + 1)),
    "soft targets": lambda x: cross_entropy(x[0], x[1].softmax(-1)),
    "with itself": lambda x: torch.cat([x, x * x]),
    "edit, then a view": edit_then_read_a_view,
    "edit, then a copy": edit_then_read_a_copy,
    "edit of a view": edit_a_view,
    "after a loss": lambda x: flat_loss(x) + x.logsumexp(-1).square().mean(),
    "a custom function": lambda x: Square.apply(x.contiguous()),
    "a peek": peek_without_gradients,
}


def derivatives(use, split):
    leaf = models.seeded(torch.randn, 2, 3, SIZE).requires_grad_()
    value = use(split(leaf.sin()))
    (grad,) = torch.autograd.grad((value * models.seeded(torch.randn, value.shape)).sum(), leaf, create_graph=True)
    return value.detach(), grad.detach(), torch.autograd.grad(grad.square().sum(), leaf)[0]


def check_uses():
    group, cut = get_mesh(tensor=torch.distributed.get_world_size()).group(TENSOR), Cut(0, (Part(SIZE),), pad_to=8)
    for name, use in (APART | GATHERED).items():
        expected = derivatives(use, torch.clone)
        actual = derivatives(use, lambda whole: LazyLogits.of(SplitVocabulary(scatter(whole, cut, group), cut, group)))
        torch.testing.assert_close(actual, expected, msg=lambda text, name=name: f"{name}: {text}")
    for use in APART.values():
        local = torch.zeros(2, 3, len(range(*cut.spans(group.size, group.rank)[0][:2])), requires_grad=True)
        with mock.patch.object(Group, "all_gather", side_effect=AssertionError("gathered")):
            use(LazyLogits.of(SplitVocabulary(local, cut, group))).sum().backward()


@pytest.mark.parametrize("world", [2, 3])
def test_split_logits_equal_whole_ones_to_the_second_derivative(world):
    run_ranks(world, check_uses)


def loss_and_logits(make_model, batch):
    engine = Run(make_model, [batch], tensor_size=2).engine(3)
    with mock.patch.object(Group, "all_gather", side_effect=AssertionError("gathered")):
        engine.backward(engine(**batch).loss)
        with torch.no_grad():
            output = engine(**batch)
    with torch.no_grad():
        assert type(engine(batch["input_ids"]).logits) is torch.Tensor
    return output.loss, output.logits


@pytest.mark.parametrize("make_model", [models.llama, models.bert])
def test_a_models_own_loss_gathers_no_logits(make_model):
    batch = models.batches(models.token_batch)[0]
    expected = models.seeded(make_model)(**batch)
    for result in run_ranks(2, loss_and_logits, make_model, batch):
        assert_equal(result, (expected.loss, expected.logits))
