from typing import Any

import pytest
import torch

from shardwise.config import Component
from shardwise.errors import ConfigError
from shardwise.train.optim.optimizers import build_optimizer


def build(name: str, params: dict[str, Any], weights: Any = None) -> torch.optim.Optimizer:
    if weights is None:
        weights = torch.nn.Linear(2, 3, device="meta").parameters()
    return build_optimizer(Component(type=name, params=params), weights)


@pytest.mark.parametrize(
    ("name", "params", "kind", "decay"),
    [
        ("Adam", {}, torch.optim.AdamW, 0),
        ("adamw", {}, torch.optim.AdamW, 0),
        ("ADAM", {"weight_decay": 0.1, "bias_correction": True}, torch.optim.AdamW, 0.1),
        ("Adam", {"adam_w_mode": False, "weight_decay": 0.1}, torch.optim.Adam, 0.1),
        ("AdamW", {"adam_w_mode": False}, torch.optim.AdamW, 0),
        ("Adam", {"torch_adam": True}, torch.optim.AdamW, 0.01),
        ("Adam", {"torch_adam": True, "adam_w_mode": False}, torch.optim.Adam, 0),
    ],
)
def test_adam_has_deepspeeds_defaults(name: str, params: dict[str, Any], kind: type, decay: float) -> None:
    optimizer = build(name, params)
    group = optimizer.param_groups[0]
    assert type(optimizer) is kind
    assert (group["lr"], group["betas"], group["eps"], group["weight_decay"]) == (1e-3, (0.9, 0.999), 1e-8, decay)


def test_a_whole_number_among_the_betas() -> None:
    assert build("Adam", {"betas": [0, 0.99]}).defaults["betas"] == (0.0, 0.99)


def test_other_names_come_from_torch_and_groups_keep_their_settings() -> None:
    layer = torch.nn.Linear(2, 3)
    optimizer = build("sgd", {"lr": 0.1, "momentum": 0.9}, [{"params": layer.weight}, {"params": layer.bias, "lr": 1}])
    assert type(optimizer) is torch.optim.SGD
    assert [(group["lr"], group["momentum"]) for group in optimizer.param_groups] == [(0.1, 0.9), (1, 0.9)]


def test_lion_follows_its_definition() -> None:
    weight, unused = (torch.nn.Parameter(torch.linspace(-1, 1, 50, dtype=torch.float64)) for _ in range(2))
    start = weight.detach().clone()
    optimizer = build("Lion", {"lr": 0.1, "betas": [0.5, 0.8], "weight_decay": 0.2}, [weight, unused])
    expected, momentum = start, torch.zeros_like(start)
    for grad in torch.randn(4, 50, dtype=torch.float64, generator=torch.Generator().manual_seed(0)):
        weight.grad = grad.clone()
        optimizer.step()
        expected = expected - 0.1 * ((0.5 * momentum + 0.5 * grad).sign() + 0.2 * expected)
        momentum = 0.8 * momentum + 0.2 * grad
    torch.testing.assert_close([weight, optimizer.state[weight]["exp_avg"], unused], [expected, momentum, start])


@pytest.mark.parametrize(
    ("name", "params", "message"),
    [
        ("OneBitLamb", {}, "'OneBitLamb' is not supported"),
        ("Muon", {"per_head_muon": True}, "per_head_muon"),
        ("Muon", {"momentum": 1.5}, "momentum and betas"),
        ("OneBitAdam", {}, "'OneBitAdam' is not supported"),
        ("AdamWW", {}, "Did you mean 'AdamW'"),
        ("Adam", {"weight_decy": 0.1}, "Did you mean 'weight_decay'"),
        ("Adam", {"fp32_optimizer_states": False}, "fp32_optimizer_states' is false"),
        ("Adam", {"adam_w_mode": "no"}, "true or false"),
        ("Adam", {"amsgrad": "no"}, "true or false"),
        ("Adam", {"lr": "auto"}, "'optimizer.params.lr' is \"auto\""),
        ("Adam", {"lr": "fast"}, "should be a number"),
        ("Adam", {"lr": -1}, "Invalid learning rate"),
        ("Adam", {"betas": [0.9]}, "two numbers"),
        ("Lion", {"betas": [0.9, 1.5]}, "betas must be"),
    ],
)
def test_wrong_settings(name: str, params: dict[str, Any], message: str) -> None:
    with pytest.raises(ConfigError, match=message):
        build(name, params)


def test_no_parameters() -> None:
    with pytest.raises(ConfigError, match="no parameters"):
        build("Adam", {}, [])
