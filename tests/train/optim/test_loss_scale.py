from typing import Any

import pytest

from shardwise.config import Fp16Settings
from shardwise.errors import UsageError
from shardwise.train.optim.loss_scale import LossScaler


def scaler(**settings: Any) -> LossScaler:
    return LossScaler(Fp16Settings(**{"initial_scale_power": 4, "loss_scale_window": 2, **settings}))


def scales(scaler: LossScaler, steps: str) -> list[float]:
    """The scale after each step, where "x" overflows and "." is clean."""
    after = []
    for step in steps:
        scaler.update(overflow=step == "x")
        after.append(scaler.scale)
    return after


@pytest.mark.parametrize(
    ("settings", "steps", "expected"),
    [
        ({}, ".....", [16, 16, 32, 32, 64]),
        ({}, "xxx", [16, 8, 4]),
        ({}, "x.x", [16, 16, 8]),
        ({}, "xx...xx", [16, 8, 8, 8, 16, 16, 8]),
        ({"consecutive_hysteresis": True}, "x.x.xx", [16, 16, 16, 16, 16, 8]),
        ({"hysteresis": 1}, "..x...", [16, 16, 8, 8, 8, 16]),
        ({"hysteresis": 1, "min_loss_scale": 6}, "xx", [8, 6]),
        ({"loss_scale": 100}, "xxx....", [100] * 7),
    ],
)
def test_the_scale_wherever_the_run_is_resumed(settings: dict[str, Any], steps: str, expected: list[float]) -> None:
    for stop in range(len(steps) + 1):
        first, second = scaler(**settings), scaler(**settings)
        head = scales(first, steps[:stop])
        second.load_state_dict(first.state_dict())
        assert head + scales(second, steps[stop:]) == expected


def test_an_overflow_at_the_lowest_scale_is_an_error() -> None:
    dynamic = scaler(hysteresis=1)
    assert scales(dynamic, "xxxx") == [8, 4, 2, 1]
    with pytest.raises(UsageError, match="lowest loss scale, 1"):
        dynamic.update(overflow=True)


def test_a_fixed_scale_outranks_a_saved_one() -> None:
    fixed = scaler(loss_scale=100)
    fixed.load_state_dict(scaler().state_dict())
    assert fixed.scale == 100
