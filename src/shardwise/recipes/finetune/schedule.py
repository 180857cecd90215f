"""The learning rate of `shardwise train`, where the config names no scheduler."""

import math
from dataclasses import dataclass
from typing import Literal

from shardwise.errors import ConfigError

Decay = Literal["cosine", "linear", "constant"]
_FLOOR = 0.1  # of the peak


@dataclass(frozen=True)
class RateCurve:
    """A linear warm-up, and then a decay. None: not given."""

    decay: Decay | None = None
    warmup: float | None = None  # a share of the steps below 1, and else their number

    def __post_init__(self) -> None:
        if self.warmup is not None and not (0 <= self.warmup < 1 or (self.warmup >= 1 and self.warmup % 1 == 0)):
            raise ConfigError(f"--warmup is {self.warmup:g}. Give a share below 1, such as 0.05, or a number of steps.")

    def flags(self) -> dict[str, str | float]:
        """Those that were given."""
        return {
            flag: value for flag, value in (("--scheduler", self.decay), ("--warmup", self.warmup)) if value is not None
        }

    def warmup_steps(self, steps: int) -> int:
        if self.warmup is None:
            return min(100, steps // 10)
        return math.ceil(round(self.warmup * steps, 6)) if self.warmup < 1 else int(self.warmup)

    def share(self, step: int, steps: int) -> float:
        """Of the peak rate."""
        if step < (warmup := self.warmup_steps(steps)):
            return (step + 1) / (warmup + 1)
        done = min(1.0, (step - warmup) / max(1, steps - 1 - warmup))
        if self.decay == "linear":
            return 1 - (1 - _FLOOR) * done
        return 1.0 if self.decay == "constant" else (1 + _FLOOR) / 2 + (1 - _FLOOR) / 2 * math.cos(math.pi * done)
