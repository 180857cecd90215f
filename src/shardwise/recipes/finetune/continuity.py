"""What a checkpoint remembers of the command that saved it, and what a later command may change."""

import json
import secrets
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from shardwise.config.sift import effective_values, takes_effect
from shardwise.data.packing import Packer
from shardwise.errors import ConfigError
from shardwise.recipes.finetune.settings import Precision, Settings

_KEY = "shardwise_train"
_BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
# How a step is computed, and not what it is.
_MESH_KEYS = ("tensor_parallel", "sequence_parallel_size", "data_parallel_size", "expert_parallel")
_LAYOUT_KEYS = (*_BATCH_KEYS, *_MESH_KEYS, "zero_optimization", "shardwise")
_FOLLOW_STEPS = ("scheduler.params.total_num_steps", "scheduler.params.warmup_num_steps")
# The optimizer's other options decide which state it has, or act only as that state is made.
_TUNABLE = tuple(f"optimizer.params.{name}" for name in ("lr", "betas", "eps", "weight_decay"))
_LABELS = {"optimizer.params.lr": "the learning rate"}
_LORA_DROPOUT = "--lora-dropout"
_FRESH_START = "or choose another --out to start a new run"


class Taken(ConfigError):
    """What is in the folder is not this run's, and only `--overwrite` may replace it."""


@dataclass(frozen=True)
class Terms:
    """What defines a run."""

    model: str  # as the user named it; only the digests are compared
    model_digest: str
    data: str
    tokens_digest: str
    seed: int
    batch_size: int
    seq_len: int
    steps: int
    config: dict[str, Any]  # see `config_terms`
    lora: dict[str, str] = field(default_factory=dict)  # by flag; empty in a full fine-tune
    model_origin: str = ""  # by which other commands find that model again
    tuning: dict[str, Any] = field(default_factory=dict)  # a `Tuning`
    from_scratch: bool = False
    eval_digest: str = ""  # of the tokens that it is validated on
    day: str = ""  # on which it began, which a chat template may print
    # The defaults of these three are what a record that lacks them was made with.
    encoding: int = 1
    packer: Packer = "first-fit"
    packs_experts: bool = False  # in a base of --base-bits

    @property
    def precision(self) -> Precision:
        enabled = {key for key in ("bf16", "bfloat16", "fp16") if self.config.get(f"{key}.enabled")}
        return "fp32" if not enabled else "fp16" if "fp16" in enabled else "bf16"


@dataclass
class Record:
    """The `client_state` of a run's checkpoints."""

    terms: Terms
    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    packs: bool = False  # measured once, so that later rows are laid out as the first were
    evals: list[list[Any]] = field(default_factory=list)  # each a step and its validation loss
    best: list[Any] | None = None  # the one of them whose checkpoint is kept
    name: str = field(default_factory=lambda: secrets.token_hex(8))  # by which trackers know the run again

    def to_client_state(self) -> dict[str, Any]:
        return {_KEY: asdict(self)}

    @staticmethod
    def from_client_state(state: dict[str, Any], path: object) -> "Record":
        try:
            terms = Terms(**state[_KEY]["terms"])
            config = {key: value for key, value in terms.config.items() if takes_effect(key) or key.startswith("--")}
            return Record(**state[_KEY] | {"terms": replace(terms, config=config)})
        except (AttributeError, KeyError, TypeError):
            raise Taken(
                f"{path} was not saved by `shardwise train`, which cannot go on from it. Choose another --out, or give "
                "--overwrite to remove it. To start from its weights, make them a model with `shardwise checkpoint "
                "export`."
            ) from None


def config_terms(settings: Settings) -> dict[str, Any]:
    """The config by dotted keys, as it reads back from JSON."""
    kept = {key: value for key, value in settings.config.items() if key not in _LAYOUT_KEYS}
    terms = json.loads(json.dumps(effective_values(kept), default=str))
    terms["optimizer.type"] = terms["optimizer.type"].lower()
    terms |= settings.schedule.flags() if settings.schedule else {}
    config = settings.parsed
    if config.precision == "fp16" and not config.fp16.loss_scale:
        terms["fp16.initial_scale_power"] = config.fp16.initial_scale_power
    else:
        terms.pop("fp16.initial_scale_power", None)
    return terms


def check_continuation(saved: Record, now: Terms, out: Path) -> list[str]:
    """Raises if `now` is another run than the saved one. Returns the changes that take effect, in words."""
    was = saved.terms
    if fault := next(_faults(was, now), None):
        raise Taken(f"the run in {out} {fault}, {_FRESH_START}. --overwrite would remove the old one.")
    if now.steps < saved.step:
        raise ConfigError(
            f"the run in {out} is at step {saved.step:,}, past the {now.steps:,} asked for. "
            f"Give --steps {saved.step} or more, {_FRESH_START}."
        )
    keys = [key for key in _changed(was.config, now.config) if was.steps == now.steps or key not in _FOLLOW_STEPS]
    changes = [
        f"{_LABELS.get(key, key)} from {_show(was.config, key)} to {_show(now.config, key)}"
        for key in keys
        if key != "fp16.initial_scale_power"  # it came or went with fp16 itself
    ]
    if (old := was.lora.get(_LORA_DROPOUT)) != (new := now.lora.get(_LORA_DROPOUT)):
        changes.append(f"{_LORA_DROPOUT} from {old} to {new}")
    if changes and now.steps == saved.step:
        raise ConfigError(
            f"the run in {out} has done its {now.steps:,} steps, so changing {changes[0]} would have no effect. "
            f"Raise --steps, {_FRESH_START}."
        )
    if was.steps != now.steps:
        changes.append(f"the steps from {was.steps:,} to {now.steps:,}")
    return changes


def is_read_anew(was: Terms, now: Terms) -> bool:
    """Whether the same data gives other tokens because it is read in another way than when the run was saved."""
    same_name = Path(was.data).name == Path(now.data).name
    return same_name and was.encoding != now.encoding and was.tokens_digest != now.tokens_digest


def _faults(was: Terms, now: Terms) -> Iterator[str]:
    """Causes before effects: another model or row length also gives other tokens."""
    if was.from_scratch != now.from_scratch:
        yield f"began {'from scratch. Add' if was.from_scratch else 'from trained weights. Drop'} --from-scratch"
    if was.model_digest != now.model_digest:
        yield f"began from {was.model}, and {now.model} now has other weights or another config. Give that model"
    if was.lora and not now.lora:
        yield f"trains a LoRA adapter, and this command all weights. Give --lora-rank {was.lora['--lora-rank']}"
    if now.lora and not was.lora:
        yield "trains all weights, and this command a LoRA adapter. Drop --lora-rank"
    for flag in _changed(was.lora, now.lora):
        if flag not in was.lora:
            yield f"has no {flag}, and this command has {now.lora[flag]}. Drop {flag}"
        elif flag != _LORA_DROPOUT:
            given = now.lora.get(flag, "none")
            yield f"has {flag} {was.lora[flag]}, and this command has {given}. Give {flag} {was.lora[flag]}"
    for name in ("seq_len", "batch_size", "seed"):
        if (old := getattr(was, name)) != (new := getattr(now, name)):
            flag = f"--{name.replace('_', '-')}"
            yield f"has {flag} {old}, and this command has {new}. Give {flag} {old}"
    if was.tokens_digest != now.tokens_digest and not is_read_anew(was, now):
        yield (
            f"began on {was.data}, and --data {now.data} now gives other tokens. Give the same data and tokenizer, "
            "with the same --columns, --chat-template, --add-tokens and share of --eval-data"
        )
    for key in _changed(was.config, now.config):
        scale = key == "fp16.initial_scale_power" and key in was.config and key in now.config
        if scale or (key.startswith("optimizer.") and key not in _TUNABLE):
            yield (
                f"has {key} = {_show(was.config, key)}, and its saved state cannot follow a change to "
                f"{_show(now.config, key)}. Change it back"
            )


def _changed(was: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [key for key in was | now if was.get(key, ...) != now.get(key, ...)]


def _show(config: dict[str, Any], key: str) -> str:
    return json.dumps(config[key]) if key in config else "its default"
