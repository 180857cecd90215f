import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from shardwise.comm import get_mesh
from shardwise.layout import TENSOR, Cut, Part
from shardwise.nn import fused_loss as loss_module
from shardwise.nn.fused_loss import LogitRule, head_cross_entropy
from shardwise.nn.parallel_layers import LayerSplit
from tests.support.ranks import run_ranks

WORDS, FEATURES = 101, 16


@pytest.fixture(autouse=True)
def _chunks_of_seven(monkeypatch):
    monkeypatch.setattr(loss_module, "CPU_CHUNK_LOGITS", 7 * WORDS)


def head(tokens, dtype=torch.float32):
    torch.manual_seed(0)
    shapes = [(tokens, FEATURES), (WORDS, FEATURES), (WORDS,)]
    return [(0.5 * torch.randn(shape)).to(dtype).requires_grad_() for shape in shapes], torch.randint(90, (tokens,))


def plain(inputs, targets, rule):
    logits = F.linear(*(tensor.double() for tensor in inputs))[:, : rule.width] * rule.scale
    return F.cross_entropy(rule.cap * torch.tanh(logits / rule.cap) if rule.cap else logits, targets, reduction="sum")


@pytest.mark.parametrize("tokens", [0, 1, 7, 23])
@pytest.mark.parametrize("rule", [LogitRule(WORDS), LogitRule(WORDS, 0.3), LogitRule(90, 2.0, 1.5)], ids=str)
def test_value_and_gradients_equal_plain_cross_entropy(tokens, rule):
    inputs, targets = head(tokens)
    ours, theirs = head_cross_entropy(*inputs, targets, rule, 0.25), 0.25 * plain(inputs, targets, rule)
    torch.testing.assert_close(ours, theirs.float())
    torch.testing.assert_close(torch.autograd.grad(3 * ours, inputs), torch.autograd.grad(3 * theirs, inputs))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("dtype", "scale"), [(torch.float16, 2.0**24), (torch.bfloat16, 1.0)])
def test_half_precision_keeps_small_gradients(dtype, scale, autocast):
    inputs, targets = head(23, torch.float32 if autocast else dtype)
    with torch.autocast("cpu", dtype, enabled=autocast):
        ours = head_cross_entropy(*inputs, targets, LogitRule(WORDS), 2.0**-26)  # unscaled, all would be 0 in fp16
    theirs = 2.0**-26 * plain(inputs, targets, LogitRule(WORDS))
    assert ours.dtype == torch.float32
    for got, expected in zip(*(torch.autograd.grad(scale * loss, inputs) for loss in (ours, theirs)), strict=True):
        assert (got - expected).float().norm() < 2 * torch.finfo(dtype).eps * expected.float().norm()


class Allocations(TorchDispatchMode):
    def __init__(self, *known):
        super().__init__()
        self.known, self.storages = {tensor.untyped_storage().data_ptr() for tensor in known}, {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.untyped_storage().data_ptr() not in self.known:
            self.storages[result.untyped_storage().data_ptr()] = result.untyped_storage()
        return result

    def floats(self):
        return sorted(storage.nbytes() // 4 for storage in self.storages.values())


@pytest.mark.parametrize("frozen", [False, True])
def test_it_allocates_one_chunk_of_logits_and_one_gradient_of_the_weight(frozen):
    (hidden, weight, _), targets = head(70)
    weight.requires_grad_(not frozen)
    with Allocations(hidden, weight, targets) as seen:
        head_cross_entropy(hidden, weight, None, targets, LogitRule(WORDS)).backward()
    expected = [7 * WORDS, hidden.numel()] + ([] if frozen else [weight.numel()])
    assert [size for size in seen.floats() if size >= WORDS] == expected


def check_split_head(rule, pad_to, dtype):
    group, cut = get_mesh(tensor=3).group(TENSOR), Cut(0, (Part(WORDS),), pad_to=pad_to)
    (hidden, *whole), targets = head(23, dtype)
    targets %= rule.width
    own = [group.local_part(tensor.detach(), cut, 0).requires_grad_() for tensor in whole]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loss_module, "CPU_CHUNK_LOGITS", 2 * WORDS)
        with Allocations(hidden, *own) as seen:
            ours = head_cross_entropy(hidden, *own, targets, rule, 0.25, LayerSplit(group, cut))
    assert max(seen.floats()) <= max(own[0].numel(), hidden.numel()) < len(hidden) * WORDS
    theirs = 0.25 * plain([hidden, *whole], targets, rule)
    of_hidden, *of_whole = torch.autograd.grad(theirs, [hidden, *whole])
    expected = [of_hidden, *(group.local_part(gradient, cut, 0) for gradient in of_whole)]
    tolerance = {"rtol": 4e-3, "atol": 4e-3} if dtype == torch.float16 else {}
    torch.testing.assert_close(ours, theirs.float(), **tolerance)
    torch.testing.assert_close(torch.autograd.grad(ours, [hidden, *own]), expected, **tolerance)


@pytest.mark.parametrize(
    ("rule", "pad_to", "dtype"),
    [
        (LogitRule(WORDS), 8, torch.float32),
        (LogitRule(WORDS, 0.3), 64, torch.float32),  # the last rank has only padding
        (LogitRule(50, 2.0, 1.5), 1, torch.float32),  # or only logits that the model drops
        (LogitRule(WORDS), 8, torch.float16),
    ],
    ids=str,
)
def test_a_head_that_is_split_by_vocabulary_gives_the_same(rule, pad_to, dtype):
    run_ranks(3, check_split_head, rule, pad_to, dtype)


def test_a_second_backward_pass_gives_the_same_gradients():
    inputs, targets = head(3)
    loss = head_cross_entropy(*inputs, targets, LogitRule(WORDS))
    expected = torch.autograd.grad(plain(inputs, targets, LogitRule(WORDS)), inputs)
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(loss, inputs, retain_graph=True), expected)
