"""The expected rates were recorded from DeepSpeed 0.20.3, one for each of the first ten updates."""

from functools import partial
from typing import Any

import pytest
import torch

from shardwise.config import Component
from shardwise.errors import ConfigError
from shardwise.train.optim.schedules import build_scheduler

BOUNDS = {"warmup_min_lr": 0.01, "warmup_max_lr": 0.05, "warmup_type": "linear"}
CYCLE = {"cycle_min_lr": 0.01, "cycle_max_lr": 0.05}
DECAYING_CYCLE = CYCLE | {
    "cycle_first_step_size": 2,
    "cycle_second_step_size": 4,
    "decay_step_size": 2,
    "decay_lr_rate": 0.5,
    "decay_mom_rate": 0.01,
}
RECORDED = [
    ("WarmupLR", {"warmup_num_steps": 4}, [0, 0, 0.05, 0.079248125] + [0.1] * 6),
    ("WarmupLR", {"warmup_num_steps": 1}, [0, 0] + [0.1] * 8),
    ("WarmupLR", {"warmup_num_steps": 4, **BOUNDS}, [0.01, 0.01, 0.02, 0.03, 0.04] + [0.05] * 5),
    (
        "WarmupDecayLR",
        {"total_num_steps": 6, "warmup_num_steps": 2, "warmup_max_lr": 1e-3},
        [0, 0, 1e-3, 1e-3, 7.5e-4, 5e-4, 2.5e-4, 0, 0, 0],
    ),
    (
        "WarmupDecayLR",
        {"total_num_steps": 7, "warmup_num_steps": 3, **BOUNDS},
        [0.01, 0.01, 0.0233333333, 0.0366666667, 0.05, 0.04, 0.03, 0.02, 0.01, 0.01],
    ),
    (
        "WarmupCosineLR",
        {"total_num_steps": 7, "warmup_num_steps": 3, "warmup_min_ratio": 0.2},
        [0, 0.02, 0.0704743803, 0.1, 0.0853568035, 0.050005, 0.0146531965, 1e-5, 1e-5, 1e-5],
    ),
    ("OneCycle", DECAYING_CYCLE, [0.01, 0.03, 0.05, 0.04, 0.03, 0.02, 0.01, 0.008, 0.00666666667, 0.00571428571]),
    (
        "OneCycle",
        {"cycle_first_step_size": 4, "cycle_first_stair_count": 2, "cycle_momentum": False, **CYCLE},
        [0.01, 0.01, 0.03, 0.03, 0.05, 0.03, 0.03, 0.01, 0.01, 0.01],
    ),
    (
        "LRRangeTest",
        {"lr_range_test_min_lr": 1e-3, "lr_range_test_step_size": 3, "lr_range_test_staircase": True},
        [0.001] * 3 + [0.002] * 3 + [0.003] * 3 + [0.004],
    ),
    (
        "LRRangeTest",
        {"lr_range_test_min_lr": 1e-3, "lr_range_test_step_size": 4, "lr_range_test_step_rate": 2},
        [0.001, 0.0015, 0.002, 0.0025, 0.003, 0.0035, 0.004, 0.0045, 0.005, 0.0055],
    ),
]


def build(name: str, params: dict[str, Any], rates: tuple[float, ...] = (0.1,), kind: Any = torch.optim.AdamW) -> Any:
    groups = [{"params": [torch.nn.Parameter(torch.ones(1))], "lr": rate} for rate in rates]
    return build_scheduler(Component(type=name, params=params), kind(groups))


def trace(scheduler: Any, updates: int, key: str = "lr") -> list[Any]:
    values = []
    for _ in range(updates):
        assert scheduler.get_last_lr() == [group["lr"] for group in scheduler.optimizer.param_groups]
        values.append(scheduler.optimizer.param_groups[0].get(key))
        scheduler.optimizer.step()
        scheduler.step()
    return values


@pytest.mark.parametrize(("name", "params", "rates"), RECORDED)
def test_rates_are_deepspeeds_also_after_a_resume(name: str, params: dict[str, Any], rates: list[float]) -> None:
    unbroken, resumed = build(name, params), build(name, params)
    head = trace(unbroken, 4)
    assert unbroken.state_dict() == {"last_batch_iteration": 3}
    resumed.load_state_dict(unbroken.state_dict())
    tail = trace(unbroken, 6)
    assert head + tail == pytest.approx(rates, rel=1e-8)
    assert trace(resumed, 6) == tail


def test_one_cycle_moves_the_betas_where_there_are_any() -> None:
    first, second = zip(*trace(build("OneCycle", DECAYING_CYCLE), 10, "betas"), strict=True)
    assert first == pytest.approx([0.8, 0.85, 0.8, 0.825, 0.85, 0.875, 0.9, 0.9045, 0.909, 0.9135])
    assert set(second) == {0.99}
    assert set(trace(build("OneCycle", CYCLE | {"cycle_momentum": False}), 3, "betas")) == {(0.9, 0.999)}
    assert set(trace(build("OneCycle", CYCLE, kind=torch.optim.SGD), 3, "betas")) == {None}


@pytest.mark.parametrize(("params", "peaks"), [({}, [0.1, 0.2]), ({"warmup_max_lr": [0.4, 0.8]}, [0.4, 0.8])])
def test_each_group_has_its_own_rate(params: dict[str, Any], peaks: list[float]) -> None:
    scheduler = build("WarmupLR", params, rates=(0.1, 0.2))
    scheduler.step(1000)
    assert [group["lr"] for group in scheduler.optimizer.param_groups] == peaks


@pytest.mark.parametrize(
    ("name", "key", "params"),
    [("WarmupDecayLR", "warmup_max_lr", {"total_num_steps": 9}), ("LRRangeTest", "lr_range_test_min_lr", {})],
)
def test_a_default_rate_never_replaces_the_optimizers(name: str, key: str, params: dict[str, Any]) -> None:
    with pytest.raises(ConfigError, match=rf"Set '{key}' to 2e-05 for the optimizer's rate, or to 0\.001"):
        build(name, params, rates=(2e-5,))
    assert trace(build(name, params, rates=(1e-3,)), 5) == trace(build(name, params | {key: 1e-3}, rates=(2e-5,)), 5)


@pytest.mark.parametrize(
    ("betas", "way_out"), [((0.9, 0.95), "give the optimizer 0.99"), ((0.5, 0.99), "cycle_max_mom")]
)
def test_default_betas_never_replace_chosen_ones(betas: tuple[float, float], way_out: str) -> None:
    adam = partial(torch.optim.AdamW, betas=betas)
    with pytest.raises(ConfigError, match=f"'cycle_momentum' to false.*{way_out}"):
        build("OneCycle", CYCLE, kind=adam)
    assert set(trace(build("OneCycle", CYCLE | {"cycle_momentum": False}, kind=adam), 3, "betas")) == {betas}


def test_torchs_schedules_by_name() -> None:
    assert trace(build("StepLR", {"step_size": 2, "gamma": 0.5}), 5) == [0.1, 0.1, 0.05, 0.05, 0.025]


@pytest.mark.parametrize(
    ("name", "params", "message"),
    [
        ("WarmupCosine", {}, "Did you mean 'WarmupCosineLR'"),
        ("WarmupLR", {"warmup_steps": 5}, "Did you mean 'warmup_num_steps'"),
        ("WarmupDecayLR", {}, "needs 'scheduler.params.total_num_steps'"),
        ("WarmupDecayLR", {"total_num_steps": "auto"}, "'scheduler.params.total_num_steps' is \"auto\""),
        ("WarmupDecayLR", {"total_num_steps": -1}, "'total_num_steps' is -1"),
        ("WarmupLR", {"warmup_type": "cosine"}, "'log' or 'linear'"),
        ("WarmupLR", {"warmup_max_lr": [0.1, 0.2]}, "has 2 values, but the optimizer has 1"),
        ("OneCycle", CYCLE | {"cycle_momentum": "no"}, "true or false"),
        ("ReduceLROnPlateau", {}, "needs a metric"),
    ],
)
def test_wrong_settings(name: str, params: dict[str, Any], message: str) -> None:
    with pytest.raises(ConfigError, match=message):
        build(name, params)
