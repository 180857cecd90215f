"""What `shardwise generate` is asked for. The quick checks come first, and torch is imported only once they pass."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardwise.errors import ConfigError, ModelError
from shardwise.launch.events import Note, Progress, Report

if TYPE_CHECKING:
    from shardwise.recipes.generate.job import Generate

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
class GenerateRequest:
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

    def prepare(self, ranks: int, scratch: Path, report: Report) -> "Generate":
        if not self.prompts and ranks > 1:
            raise ConfigError("A chat runs on one rank, with all the cores. Drop --tp, or give --prompt.")
        if self.raw and self.system is not None:
            raise ConfigError("--system goes into the chat template, which --raw skips. Drop one.")
        for text in (*self.prompts, self.system or ""):
            if any("\ud800" <= character <= "\udfff" for character in text):
                raise ConfigError(f"{text[:40]!a} is not valid UTF-8. Check the terminal's encoding.")
        self.sampling.check(report)
        from shardwise.config.inference import load_inference_config

        load_inference_config(None, {"dtype": self.dtype or "auto"})
        report(Progress("Finding the model"))
        from shardwise.loading import find_model
        from shardwise.recipes.generate.job import Generate

        source = find_model(self.model, adapter=self.adapter)
        source.config()
        own = source.companions if self.tokenizer is None else find_model(self.tokenizer, weights=False).companions
        if not own.has_tokenizer:
            raise ModelError(
                f"{self.tokenizer or self.model} has no tokenizer. Give --tokenizer the hub id or folder of one, such "
                "as that of the model that training began from."
            )
        if own.name not in (self.model, self.adapter, self.tokenizer):
            report(Note(f"Using the tokenizer of {own.name}, which the run began from."))
        job = Generate(self, source, own.tokenizer())
        if self.system is not None and not job.has_template:
            raise ConfigError(f"{self.model} has no chat template to put --system into. Begin the prompt with it.")
        return job


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
