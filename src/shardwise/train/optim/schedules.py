"""DeepSpeed's learning-rate schedules, and torch's by name.

A schedule's whole state is a counter that starts at -1 and rises after each update, so update n (from 1) runs at the
rate of iteration n - 2.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from shardwise.config import Component, did_you_mean
from shardwise.errors import ConfigError
from shardwise.train.optim.arguments import construct

PerGroup = float | Sequence[float]


class _Default(float):
    """One of DeepSpeed's defaults, which `is` tells from the same number given on purpose."""


_DEFAULT_RATE, _DEFAULT_BETA = _Default(0.001), _Default(0.9)


def _number(name: str, value: Any, least: float = 0) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value < math.inf:
        raise ConfigError(f"'{name}' is {value!r}, but should be a number, {least} or more")
    return value


def _per_group(name: str, value: PerGroup, optimizer: Optimizer) -> list[float]:
    count = len(optimizer.param_groups)
    values = value if isinstance(value, list | tuple) else [value] * count
    if len(values) != count:
        raise ConfigError(f"'{name}' has {len(values)} values, but the optimizer has {count} parameter group(s)")
    return [float(_number(name, item)) for item in values]


def _rates(optimizer: Optimizer) -> list[float]:
    return [float(group["lr"]) for group in optimizer.param_groups]


def _refuse_default_rate(name: str, value: PerGroup | None, optimizer: Optimizer) -> None:
    """DeepSpeed would run at its default, and the user most likely means the optimizer's rate."""
    if value is _DEFAULT_RATE and set(rates := _rates(optimizer)) != {value}:
        own = rates if len(set(rates)) > 1 else rates[0]
        raise ConfigError(
            f"The optimizer's lr is {own}, but with no '{name}' this schedule would use {value} in its place. Set "
            f"'{name}' to {own} for the optimizer's rate, or to {value} to run as DeepSpeed does."
        )


def _between(lows: Sequence[float], highs: Sequence[float], share: float) -> list[float]:
    return [low + (high - low) * share for low, high in zip(lows, highs, strict=True)]


class _Ramp:
    """The warm-up's rise from 0 to 1."""

    def __init__(self, steps: int, shape: str) -> None:
        if shape not in ("log", "linear"):
            raise ConfigError(f"'warmup_type' is {shape!r}, but should be 'log' or 'linear'")
        self.steps, self.shape = max(2, _number("warmup_num_steps", steps)), shape

    def __call__(self, iteration: int) -> float:
        iteration = max(0, iteration)
        if iteration >= self.steps:
            return 1.0
        return math.log(iteration + 1) / math.log(self.steps) if self.shape == "log" else iteration / self.steps


class Schedule(ABC):
    """Keeps the optimizer's rates at those of the counter. A subclass calls `__init__` once it can answer `get_lr`."""

    def __init__(self, optimizer: Optimizer, last_batch_iteration: int, peaks: list[float]) -> None:
        self.optimizer, self.peaks = optimizer, peaks  # each group's highest rate, or the first if there is none
        self.step(int(_number("last_batch_iteration", last_batch_iteration, -1)))

    @abstractmethod
    def get_lr(self) -> list[float]:
        """The rate of each parameter group at `last_batch_iteration`."""

    def step(self, last_batch_iteration: int | None = None) -> None:
        self.last_batch_iteration: int = (
            self.last_batch_iteration + 1 if last_batch_iteration is None else last_batch_iteration
        )
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = rate

    def get_last_lr(self) -> list[float]:
        return self.get_lr()

    def state_dict(self) -> dict[str, int]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.step(state["last_batch_iteration"])


class WarmupLR(Schedule):
    """Rises from the minimum to the maximum, which is by default each group's own rate, and stays there."""

    def __init__(
        self,
        optimizer: Optimizer,
        warmup_min_lr: PerGroup = 0.0,
        warmup_max_lr: PerGroup | None = None,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        if warmup_max_lr is None:
            warmup_max_lr = _rates(optimizer)
        self._lows = _per_group("warmup_min_lr", warmup_min_lr, optimizer)
        self._ramp = _Ramp(warmup_num_steps, warmup_type)
        super().__init__(optimizer, last_batch_iteration, _per_group("warmup_max_lr", warmup_max_lr, optimizer))

    def get_lr(self) -> list[float]:
        return _between(self._lows, self.peaks, self._ramp(self.last_batch_iteration))


class WarmupDecayLR(WarmupLR):
    """Warms up, then falls in a straight line to the minimum."""

    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_lr: PerGroup = 0.0,
        warmup_max_lr: PerGroup | None = _DEFAULT_RATE,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self._total = _number("total_num_steps", total_num_steps)
        _refuse_default_rate("warmup_max_lr", warmup_max_lr, optimizer)
        super().__init__(optimizer, warmup_min_lr, warmup_max_lr, warmup_num_steps, warmup_type, last_batch_iteration)

    def get_lr(self) -> list[float]:
        if self.last_batch_iteration < self._ramp.steps:
            return super().get_lr()
        left = max(0, self._total - self.last_batch_iteration) / max(1, self._total - self._ramp.steps)
        return _between(self._lows, self.peaks, left)


class WarmupCosineLR(Schedule):
    """Warms up to each group's own rate, then follows half a cosine down to `cos_min_ratio` of it."""

    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_ratio: float = 0.0,
        warmup_num_steps: int = 1000,
        cos_min_ratio: float = 1e-4,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self._total = _number("total_num_steps", total_num_steps)
        self._start = _number("warmup_min_ratio", warmup_min_ratio)
        self._end = _number("cos_min_ratio", cos_min_ratio)
        self._ramp = _Ramp(warmup_num_steps, warmup_type)
        super().__init__(optimizer, last_batch_iteration, _rates(optimizer))

    def get_lr(self) -> list[float]:
        iteration, warmup = self.last_batch_iteration, self._ramp.steps
        if iteration < 0:
            ratio = 0.0
        elif iteration < warmup:
            ratio = self._start + (1 - self._start) * self._ramp(iteration)
        else:
            progress = min(1.0, (iteration - warmup + 1) / max(1, self._total - warmup))
            ratio = self._end + (1 - self._end) * (1 + math.cos(math.pi * progress)) / 2
        return [peak * ratio for peak in self.peaks]


class OneCycle(Schedule):
    """One rise and fall of the rate, then a slow decay. The optimizer's first beta moves the other way."""

    _SECOND_BETA = 0.99  # DeepSpeed sets it whatever the optimizer had

    def __init__(
        self,
        optimizer: Optimizer,
        cycle_min_lr: PerGroup,
        cycle_max_lr: PerGroup,
        decay_lr_rate: float = 0.0,
        cycle_first_step_size: int = 2000,
        cycle_second_step_size: int | None = None,
        cycle_first_stair_count: int = 0,
        cycle_second_stair_count: int | None = None,
        decay_step_size: int = 0,
        cycle_momentum: bool = True,
        cycle_min_mom: PerGroup = 0.8,
        cycle_max_mom: PerGroup = _DEFAULT_BETA,
        decay_mom_rate: float = 0.0,
        last_batch_iteration: int = -1,
    ) -> None:
        if cycle_second_step_size is None:
            cycle_second_step_size = cycle_first_step_size
        if cycle_second_stair_count is None:
            cycle_second_stair_count = cycle_first_stair_count
        self._lows = _per_group("cycle_min_lr", cycle_min_lr, optimizer)
        self._low_betas = _per_group("cycle_min_mom", cycle_min_mom, optimizer)
        self._high_betas = _per_group("cycle_max_mom", cycle_max_mom, optimizer)
        self._rise = _number("cycle_first_step_size", cycle_first_step_size, 1)
        self._fall = _number("cycle_second_step_size", cycle_second_step_size)
        self._rise_stairs = _number("cycle_first_stair_count", cycle_first_stair_count)
        self._fall_stairs = _number("cycle_second_stair_count", cycle_second_stair_count)
        self._decay_period = _number("decay_step_size", decay_step_size)
        self._lr_decay = _number("decay_lr_rate", decay_lr_rate)
        self._beta_decay = _number("decay_mom_rate", decay_mom_rate, -1)
        self._cycles_betas = cycle_momentum and "betas" in optimizer.param_groups[0]
        if self._cycles_betas and last_batch_iteration == -1:
            self._refuse_chosen_betas(optimizer, is_default=cycle_max_mom is _DEFAULT_BETA)
        super().__init__(optimizer, last_batch_iteration, _per_group("cycle_max_lr", cycle_max_lr, optimizer))

    def get_lr(self) -> list[float]:
        decay = 1 + self._lr_decay * self._periods_past_cycle()
        return [rate / decay for rate in _between(self._lows, self.peaks, self._height())]

    def step(self, last_batch_iteration: int | None = None) -> None:
        super().step(last_batch_iteration)
        if self._cycles_betas:
            depth = 1.0 if self.last_batch_iteration < 0 else self._height()
            growth = 1 + self._beta_decay * self._periods_past_cycle()
            betas = _between(self._high_betas, self._low_betas, depth)
            for group, beta in zip(self.optimizer.param_groups, betas, strict=True):
                group["betas"] = (beta * growth, self._SECOND_BETA)

    def _refuse_chosen_betas(self, optimizer: Optimizer, is_default: bool) -> None:
        """Adam's own defaults are nobody's choice."""
        for first, second in (group["betas"] for group in optimizer.param_groups):
            if second not in (0.999, self._SECOND_BETA):
                own, agree = f"the second to {self._SECOND_BETA}", f"give the optimizer {self._SECOND_BETA}"
            elif is_default and first not in (_DEFAULT_BETA, *self._low_betas):
                own, agree = f"the first to at most {_DEFAULT_BETA}", "give 'cycle_max_mom'"
            else:
                continue
            raise ConfigError(
                f"The optimizer's betas are ({first:g}, {second:g}), but OneCycle would set {own}. To keep them, set "
                f"'cycle_momentum' to false; to have them moved as in DeepSpeed, {agree}."
            )

    def _height(self) -> float:
        """0 at both ends of the cycle and after it, 1 at its peak."""
        position, end = self.last_batch_iteration + 1, self._rise + self._fall
        if position >= end:
            return 0.0
        if position <= self._rise:
            distance, length, stairs = float(position), self._rise, self._rise_stairs
        else:
            distance, length, stairs = end - position, self._fall, self._fall_stairs
        return distance * stairs // length / stairs if stairs else distance / length

    def _periods_past_cycle(self) -> float:
        past = max(0, self.last_batch_iteration + 1 - self._rise - self._fall)
        return past / self._decay_period if self._decay_period else 0.0


class LRRangeTest(Schedule):
    """Raises the rate without end, to find the largest that trains."""

    def __init__(
        self,
        optimizer: Optimizer,
        lr_range_test_min_lr: PerGroup = _DEFAULT_RATE,
        lr_range_test_step_size: int = 2000,
        lr_range_test_step_rate: float = 1.0,
        lr_range_test_staircase: bool = False,
        last_batch_iteration: int = -1,
    ) -> None:
        _refuse_default_rate("lr_range_test_min_lr", lr_range_test_min_lr, optimizer)
        self._period = _number("lr_range_test_step_size", lr_range_test_step_size, 1)
        self._growth = _number("lr_range_test_step_rate", lr_range_test_step_rate)
        self._staircase = lr_range_test_staircase
        rates = _per_group("lr_range_test_min_lr", lr_range_test_min_lr, optimizer)
        super().__init__(optimizer, last_batch_iteration, rates)

    def get_lr(self) -> list[float]:
        periods = (self.last_batch_iteration + 1) / self._period
        return [low * (1 + self._growth * (math.floor(periods) if self._staircase else periods)) for low in self.peaks]


def build_scheduler(settings: Component, optimizer: Optimizer) -> Schedule | lr_scheduler.LRScheduler:
    """The schedule that the config's `scheduler` block describes. It sets the first rates at once."""
    classes: dict[str, Any] = {name: getattr(lr_scheduler, name) for name in lr_scheduler.__all__}
    classes |= {cls.__name__: cls for cls in (WarmupLR, WarmupDecayLR, WarmupCosineLR, OneCycle, LRRangeTest)}
    del classes["LRScheduler"]
    if settings.type not in classes:
        raise ConfigError(f"Unknown 'scheduler.type' '{settings.type}'. {did_you_mean(settings.type, classes)}")
    if settings.type == "ReduceLROnPlateau":
        raise ConfigError(
            "ReduceLROnPlateau needs a metric at each step, which a config cannot give. "
            "Build it in Python on the optimizer that initialize() returns, and step it yourself."
        )
    return construct("scheduler", classes[settings.type], optimizer, settings.params)
