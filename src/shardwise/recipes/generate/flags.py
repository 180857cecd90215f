"""The flags of `shardwise generate`, and what can be said against them before any file is read."""

import math
from dataclasses import dataclass, field
from typing import Any

from shardwise.errors import ConfigError
from shardwise.launch.events import Note, Report

MAX_NEW_TOKENS = 512


@dataclass(frozen=True)
class Sampling:
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None

    @property
    def _shaping(self) -> dict[str, Any]:
        names = ("temperature", "top_k", "top_p", "min_p")
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    @property
    def samples(self) -> bool:
        return bool(self._shaping) and self.temperature != 0

    def check(self, report: Report) -> None:
        for name, value in vars(self).items():
            if value is not None and not math.isfinite(value):
                raise ConfigError(f"{_flag(name)} is {value}. Give a finite number.")
        if self.repetition_penalty is not None and self.repetition_penalty <= 0:
            raise ConfigError("--repetition-penalty must be above 0. It does nothing at 1, and 1.1 is usual.")
        if self.temperature == 0 and len(self._shaping) > 1:
            raise ConfigError(f"--temperature 0 is greedy, which contradicts {_flag([*self._shaping][1])}. Drop one.")
        if self.seed is not None and not self.samples:
            report(Note("--seed changes nothing, as the text is greedy. Add --temperature to sample."))

    def settings(self) -> dict[str, Any]:
        """For a `GenerationConfig`. What is not named stays as the model has it."""
        unused = ("temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")
        penalty = {} if self.repetition_penalty is None else {"repetition_penalty": self.repetition_penalty}
        return {"do_sample": self.samples} | (self._shaping if self.samples else dict.fromkeys(unused)) | penalty


@dataclass(frozen=True)
class GenerateFlags:
    model: str
    prompts: tuple[str, ...] = ()  # none, for a chat
    dtype: str | None = None
    adapter: str | None = None
    tokenizer: str | None = None
    system: str | None = None
    raw: bool = False
    max_new_tokens: int = MAX_NEW_TOKENS
    sampling: Sampling = field(default_factory=Sampling)
    streams: bool = True

    def check(self, ranks: int, report: Report) -> None:
        if not self.prompts and ranks > 1:
            raise ConfigError("A chat runs on one rank, with all the cores. Drop --tp, or give --prompt.")
        if self.raw and self.system is not None:
            raise ConfigError("--system goes into the chat template, which --raw skips. Drop one.")
        for text in (*self.prompts, self.system or ""):
            if any("\ud800" <= character <= "\udfff" for character in text):
                raise ConfigError(f"{text[:40]!a} is not valid UTF-8. Check the terminal's encoding.")
        self.sampling.check(report)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
