"""When each weight loses a bit. Pure arithmetic, and the same on every rank."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from xxhash import xxh32_intdigest

from shardwise.config.moq import MoQSettings
from shardwise.materialize.report import listing
from shardwise.quant.moq.grid import MoqGrid
from shardwise.quant.moq.selection import Chosen


@dataclass
class Course:
    """How far one weight has come."""

    bits: int
    steps: int = 0  # how often it has been rounded; 0 before the offset
    periods: int = 1  # the next drop comes when `steps` reaches this many of the configured periods
    dropped_at: int = 0


class BitSchedule:
    def __init__(
        self, settings: MoQSettings, weights: Mapping[str, Chosen], blocks: Mapping[str, str], seed: int
    ) -> None:
        """`blocks` names the block of each weight that is in one whose curvature counts."""
        self._settings, self._weights, self._blocks, self._seed = settings, weights, blocks, seed
        self.updates = 0  # that did not overflow
        self.sharpness: dict[str, float] = {}  # by block, from 0 to 1
        self._measured_at: int | None = None
        self.courses = {name: Course(chosen.rule.start_bits) for name, chosen in weights.items()}
        self._begin()

    def advance(self) -> list[str]:
        """After an update. Returns the weights that have lost a bit."""
        self.updates += 1
        started = self.updates >= self._settings.offset
        return [name for name, course in self.courses.items() if (started or course.steps) and self._tick(name)]

    def wants_curvature(self) -> bool:
        """Whether the coming update sets a period that an eigenvalue can stretch, and the last ones are too old."""
        settings = self._settings.eigenvalue
        if settings is None:
            return False
        if self._measured_at is not None and self.updates - self._measured_at < settings.gas_boundary_resolution:
            return False
        started = self.updates + 1 >= self._settings.offset
        for name in self._blocks:
            course, rule = self.courses[name], self._weights[name].rule
            is_due = (started or course.steps) and course.steps + 1 >= course.periods * rule.period > 0
            if is_due and course.bits - 1 > rule.target_bits:
                return True
        return False

    def set_sharpness(self, sharpness: Mapping[str, float]) -> None:
        self.sharpness, self._measured_at = dict(sharpness), self.updates

    def grid(self, name: str) -> MoqGrid | None:
        """None before the offset."""
        course, (_, rule, groups) = self.courses[name], self._weights[name]
        if not course.steps:
            return None
        if course.bits < 3:
            return MoqGrid(groups, course.bits)
        key = xxh32_intdigest(f"{self._seed} {name} {course.steps}".encode()) if self._settings.stochastic else None
        return MoqGrid(groups, course.bits, rule.symmetric, key)

    def above_target(self) -> dict[str, int]:
        """The widths of the weights that are rounded and have bits yet to lose."""
        begun = {name: course.bits for name, course in self.courses.items() if course.steps}
        return {name: bits for name, bits in begun.items() if bits > self._weights[name].rule.target_bits}

    def float_share(self, name: str) -> float:
        """Of the unrounded weight in the blend."""
        course, rate = self.courses[name], self._settings.blending
        share = 0.0 if rate is None else 1 - rate * (course.steps - course.dropped_at)
        return share if share > 1e-9 else 0.0

    def state_dict(self) -> dict[str, Any]:
        return {
            "updates": self.updates,
            "seed": self._seed,
            "sharpness": dict(self.sharpness),
            "measured_at": self._measured_at,
            "settings": self._terms(),
            "weights": {
                name: asdict(course) | {"rule": asdict(self._weights[name].rule)}
                for name, course in self.courses.items()
            },
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> list[str]:
        """The config of today governs, from the point that each weight had reached. Returns what has changed."""
        saved, courses = state["weights"], {}
        for name, (_, rule, _) in self._weights.items():
            course = Course(rule.start_bits)
            if name in saved and saved[name]["steps"]:
                course = Course(*(int(saved[name][key]) for key in asdict(course)))
                course.bits = min(max(course.bits, rule.target_bits), rule.start_bits)
            courses[name] = course
        changes = [f"{key} is another" for key, value in self._terms().items() if state["settings"][key] != value]
        ours = {name: asdict(chosen.rule) for name, chosen in self._weights.items()}
        differences = {
            "other widths, periods or groups for": [n for n in ours if n in saved and saved[n]["rule"] != ours[n]],
            "newly quantized:": [name for name in ours if name not in saved],
            "no longer quantized:": [name for name in saved if name not in ours],
        }
        changes += (f"{what} {listing(names)}" for what, names in differences.items() if names)
        self.courses, self.updates, self._seed = courses, int(state["updates"]), int(state["seed"])
        self.sharpness, self._measured_at = dict(state["sharpness"]), state["measured_at"]
        if self._settings.eigenvalue is None:
            self.sharpness, self._measured_at = {}, None
        self._begin()
        return changes

    def restart(self, updates: int) -> None:
        """For a run that has come this far in floats."""
        self.courses = {name: Course(chosen.rule.start_bits) for name, chosen in self._weights.items()}
        self.updates, self.sharpness, self._measured_at = updates, {}, None
        self._begin()

    def _terms(self) -> dict[str, Any]:
        settings = self._settings
        return {
            "schedule_offset": settings.offset,
            "rounding": "stochastic" if settings.stochastic else "nearest",
            "fp16_mixed_quantize": settings.blending,
            "eigenvalue.enabled": settings.eigenvalue is not None,
        }

    def _begin(self) -> None:
        """Once the offset has passed, no forward pass sees a weight in floats."""
        for name, course in self.courses.items():
            if not course.steps and self.updates >= self._settings.offset:
                self._tick(name)

    def _tick(self, name: str) -> bool:
        course, rule = self.courses[name], self._weights[name].rule
        course.steps += 1
        if course.bits <= rule.target_bits or course.steps < course.periods * rule.period:
            return False
        stretch = 1 + math.floor(4 * self.sharpness.get(self._blocks.get(name, ""), 0.0))
        course.bits, course.periods, course.dropped_at = course.bits - 1, 2 * course.periods * stretch, course.steps
        return True
