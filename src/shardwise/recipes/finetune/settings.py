"""One engine config out of a command's flags, the user's config file and the defaults."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from shardwise.config import Config, load_config, read_config
from shardwise.config.environment import is_elastic
from shardwise.config.resolve import divisor_from
from shardwise.config.schema import Recompute
from shardwise.errors import ConfigError
from shardwise.recipes.finetune.defaults import DEFAULT_BATCH_SIZE, usual_lr
from shardwise.recipes.finetune.schedule import RateCurve
from shardwise.recipes.lora import LoraFlags

Precision = Literal["fp32", "bf16", "fp16"]

DEFAULT_STAGE = 3
DEFAULT_KEEP = 2
MICRO_BATCH_TOKENS = 1024
_PRECISION_BLOCKS = {"fp16", "bf16", "bfloat16", "torch_autocast"}
_TENSOR_SIZE_KEYS = [f"tensor_parallel.{key}" for key in ("autotp_size", "tp.tp_size", "tensor_parallel.tp_size")]


@dataclass(frozen=True)
class Flags:
    """None: not given."""

    config: Path | None = None
    stage: int | None = None
    batch_size: int | None = None
    micro_batch_size: int | None = None
    lr: float | None = None
    precision: Precision | None = None
    tp: int | None = None
    lora: LoraFlags = field(default_factory=LoraFlags)
    compile: bool | None = None
    recompute: Recompute | None = None
    sp: int | None = None
    ep: int | None = None
    optimizer: str | None = None
    weight_decay: float | None = None
    schedule: RateCurve = field(default_factory=RateCurve)
    usual_precision: Precision = "fp32"  # where neither the flag nor the file names one
    usual_lr: float | None = None  # likewise; None is a small model's
    usual_batch_size: int = DEFAULT_BATCH_SIZE


@dataclass(frozen=True)
class Saving:
    every: int | None = None  # steps; None goes by the clock
    keep: int = DEFAULT_KEEP
    overwrite: bool = False  # another run's checkpoints and model may be removed
    place: str | None = None  # of the checkpoints, if not in the run's folder
    best: bool = False  # the model is written from the checkpoint with the lowest validation loss


@dataclass(frozen=True)
class Settings:
    """The engine's batch, micro-batch x accumulation x data ranks, is `batch_size` rounded up with empty rows."""

    config: dict[str, Any]
    batch_size: int
    micro_batch_size: int
    accumulation_steps: int
    parsed: Config  # `config` as the engine reads it
    schedule: RateCurve | None  # None if the file has a scheduler, or an optimizer and so a constant rate
    notes: tuple[str, ...] = ()  # the file's keys that were fitted to the ranks


def resolve_settings(
    flags: Flags, ranks: int, seq_len: int, steps: int | None, saved_batch: int | None = 0
) -> Settings:
    """`steps` may be None while the data is unread: the config is then good for checking only.

    `saved_batch` is the global batch of the run that is resumed, 0 for a new run, and None while that is not known.
    A resume fits to its ranks what the file says about theirs.
    """
    merge = _Merge(flags.config)
    default_lr = flags.usual_lr or usual_lr(0, bool(flags.lora.rank), from_scratch=False)
    if flags.lr is not None and not 0 < flags.lr < math.inf:
        raise ConfigError(f"--lr must be a positive number, not {flags.lr}. Try {default_lr}.")
    if isinstance(merge.config.get("zero_optimization"), bool):
        merge.config["zero_optimization"] = {"stage": int(merge.config["zero_optimization"])}
    merge.settle("zero_optimization.stage", DEFAULT_STAGE, "--stage", flags.stage)
    asked = [f"{flag} {value}" for flag, value in flags.schedule.flags().items()]
    if asked and "scheduler" in merge.config:
        raise merge.contradiction(asked[0], "the scheduler")
    schedule = flags.schedule if asked or not {"optimizer", "scheduler"} & merge.config.keys() else None
    names_precision = not _PRECISION_BLOCKS.isdisjoint(merge.config)
    _settle_precision(merge, flags.precision or (None if names_precision else flags.usual_precision))
    for key in ("compile", "recompute"):
        if (given := getattr(flags, key)) is not None:
            merge.settle(f"shardwise.{key}", None, f"--{key}", given)
    _settle_optimizer(merge, flags, default_lr, steps or 1 << 30)
    left = ranks // _settle_tensor_size(merge, flags.tp, ranks, resuming=saved_batch != 0)
    sequence_size = _settle_size(merge, "sequence_parallel_size", "--sp", flags.sp, left, saved_batch != 0)
    data_size = left // sequence_size
    if flags.ep is not None:
        merge.settle("expert_parallel.enabled", None, "--ep", True)
    if merge.get("expert_parallel.enabled"):
        _settle_size(merge, "expert_parallel.autoep_size", "--ep", flags.ep, left, saved_batch != 0)
    if saved_batch != 0:
        _fit_shard_size(merge, data_size, sequence_size)
        if merge.get("data_parallel_size") is not None:
            merge.fit("data_parallel_size", data_size, "as that many ranks split the batch")
    batch, micro, accumulation = _settle_batch(merge, flags, data_size, seq_len, saved_batch)
    merge.config |= {
        "train_batch_size": micro * accumulation * data_size,
        "train_micro_batch_size_per_gpu": micro,
        "gradient_accumulation_steps": accumulation,
    }
    try:
        config = load_config(merge.config, ranks)
    except ConfigError as error:
        raise merge.locate(error, ranks) from None
    if not config.managed_accumulation:
        raise ConfigError(f"{flags.config}: managed_gradient_accumulation is for loops of your own. Remove the key.")
    return Settings(merge.config, batch, micro, accumulation, config, schedule, (*merge.notes,))


def recompute_of(mode: Recompute | None, activation_checkpointing: bool | None) -> Recompute | None:
    """`--activation-checkpointing` is another name for `--recompute full`."""
    if activation_checkpointing is None:
        return mode
    implied: Recompute = "full" if activation_checkpointing else "none"
    if mode not in (None, implied):
        flag = f"--{'no-' * (not activation_checkpointing)}activation-checkpointing"
        raise ConfigError(f"{flag} means --recompute {implied}, and contradicts --recompute {mode}. Drop one.")
    return implied


class _Merge:
    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.config: dict[str, Any] = _without_auto(read_config(path)) if path else {}
        self.notes: list[str] = []

    def get(self, key: str) -> Any:
        value: Any = self.config
        for name in key.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        return value

    def settle(self, key: str, default: Any, flag: str = "", given: Any = None) -> Any:
        """Set `key` from the file, or else the flag, or else the default."""
        found = self.get(key)
        if found is not None and given is not None and found != given:
            raise self.contradiction(f"{flag} {given}", f"{key} = {found!r}")
        value = found if found is not None else given if given is not None else default
        *sections, name = key.split(".")
        section = self.config
        for step in sections:
            section = section.setdefault(step, {})
            if not isinstance(section, dict):
                raise ConfigError(f"{self.path}: {step} must be an object, in braces, not {section!r}.")
        section[name] = value
        return value

    def fit(self, key: str, value: int, why: str) -> None:
        """Replace a value that the file gives for another number of ranks."""
        if (found := self.get(key)) != value:
            self.notes.append(f"{key} is {value}, and not the {found} of {self.path}, {why}.")
            *sections, name = key.split(".")
            (self.get(".".join(sections)) if sections else self.config)[name] = value

    def locate(self, error: ConfigError, ranks: int) -> ConfigError:
        """The merged config's error, with its line if the file alone has the same fault."""
        if self.path is None:
            return error
        cause = str(error).removeprefix("Config: ")
        try:
            load_config(self.path, ranks)
        except ConfigError as own:
            if str(own).endswith(cause):
                return own
        return ConfigError(f"{self.path}: {cause}")

    def contradiction(self, flag: str, setting: str) -> ConfigError:
        return ConfigError(f"{flag} contradicts {setting} in {self.path}. Drop the flag or change the file.")


def _without_auto(section: dict[str, Any]) -> dict[str, Any]:
    """Configs made for the transformers Trainer say "auto" where the command line decides."""
    given = {k: v for k, v in section.items() if v != "auto" and (v is not None or k == "gradient_clipping")}
    return {k: _without_auto(v) if isinstance(v, dict) else v for k, v in given.items()}


def _settle_precision(merge: _Merge, precision: Precision | None) -> None:
    if precision is None:
        return
    for section, kind in (("fp16", "fp16"), ("bf16", "bf16"), ("bfloat16", "bf16")):
        enabled = merge.get(f"{section}.enabled")
        if enabled is not None and bool(enabled) != (kind == precision):
            raise merge.contradiction(f"--precision {precision}", f"{section}.enabled = {str(enabled).lower()}")
    if precision != "fp32":
        merge.settle(
            "bfloat16.enabled" if precision == "bf16" and "bfloat16" in merge.config else f"{precision}.enabled", True
        )


def _settle_optimizer(merge: _Merge, flags: Flags, default_lr: float, steps: int) -> None:
    lr_flag, named = flags.lr, merge.get("optimizer.type")
    if flags.weight_decay is not None and not 0 <= flags.weight_decay < math.inf:
        raise ConfigError(f"--weight-decay must be 0 or more, not {flags.weight_decay}. Try 0.01.")
    if "optimizer" not in merge.config or flags.weight_decay is not None:
        merge.settle("optimizer.params.weight_decay", 0.0, "--weight-decay", flags.weight_decay)
    if str(named).lower() != str(flags.optimizer).lower() or named is None:
        merge.settle("optimizer.type", "AdamW", "--optimizer", flags.optimizer)
    lr = merge.settle("optimizer.params.lr", default_lr, "--lr", lr_flag)
    scheduler = merge.get("scheduler.type")
    if scheduler in ("WarmupLR", "WarmupDecayLR", "WarmupCosineLR"):
        merge.settle("scheduler.params.warmup_num_steps", max(2, RateCurve().warmup_steps(steps)))
        if scheduler != "WarmupLR":
            merge.settle("scheduler.params.total_num_steps", steps)
        if scheduler != "WarmupCosineLR":
            merge.settle("scheduler.params.warmup_max_lr", lr, "--lr", lr_flag)
    elif scheduler is not None and lr_flag is not None:
        raise merge.contradiction(f"--lr {lr_flag}", f"the {scheduler} scheduler, which sets the rate itself,")


def _settle_tensor_size(merge: _Merge, flag: int | None, ranks: int, resuming: bool) -> int:
    sizes = {key: value for key in _TENSOR_SIZE_KEYS if (value := merge.get(key)) is not None}
    for key, value in sizes.items():
        if type(value) is not int or value < 0:
            raise ConfigError(f"{merge.path}: {key} must be a whole number of ranks, not {value!r}.")
    if any(sizes.values()):  # as in DeepSpeed, 0 leaves it unset
        key, size = max(sizes.items(), key=lambda item: item[1])
        if resuming and ranks % size and flag in (None, math.gcd(size, ranks)):
            size = math.gcd(size, ranks)
            for each in filter(sizes.get, sizes):
                merge.fit(each, size, "which does not divide these ranks")
        if flag not in (None, size):
            raise merge.contradiction(f"--tp {flag}", f"{key} = {size}")
        origin = f"{key} = {size} in {merge.path}"
    else:
        size, origin = flag or 1, f"--tp {flag}"
        if size > 1:
            merge.settle("tensor_parallel.autotp_size", size)
            merge.config["tensor_parallel"]["autotp_size"] = size
    if ranks % size:
        raise ConfigError(
            f"{origin} does not divide the {ranks} rank{'s' * (ranks > 1)}: each copy of the model takes {size}. "
            f"Run on a multiple, such as --ranks {-(-ranks // size) * size}."
        )
    return size


def _settle_size(merge: _Merge, key: str, flag: str, given: int | None, ranks: int, resuming: bool) -> int:
    """Of sequence or expert parallelism, among the `ranks` that tensor parallelism leaves."""
    if (found := merge.get(key)) is not None and (type(found) is not int or found < -1):
        raise ConfigError(f"{merge.path}: {key} must be a whole number of ranks, not {found!r}.")
    if resuming and found and ranks % found and given in (None, math.gcd(found, ranks)):
        merge.fit(key, math.gcd(found, ranks), "which does not divide these ranks")
    size = 1 if found is None and given is None else max(1, merge.settle(key, None, flag, given))
    if ranks % size:
        origin = f"{flag} {size}" if given else f"{key} = {size} in {merge.path}"
        raise ConfigError(
            f"{origin} does not divide the {ranks} rank{'s' * (ranks > 1)} that are there for it. Raise --ranks to a "
            f"multiple of {size}, times any --tp."
        )
    return size


def _fit_shard_size(merge: _Merge, data_size: int, sequence_size: int) -> None:
    size = merge.get(key := "zero_optimization.mics_shard_size")
    if type(size) is int and 0 < size < data_size * sequence_size:  # larger groups, as smaller might not hold the state
        fitting = divisor_from(data_size, -(-size // sequence_size)) * sequence_size
        merge.fit(key, fitting, "which does not divide these ranks")


def _settle_batch(
    merge: _Merge, flags: Flags, ranks: int, seq_len: int, saved_batch: int | None
) -> tuple[int, int, int]:
    for key in ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"):
        if (value := merge.get(key)) is not None and (type(value) is not int or value < 1):
            raise ConfigError(f"{merge.path}: {key} must be a whole number of 1 or more, not {value!r}.")
    batch = merge.settle("train_batch_size", None, "--batch-size", flags.batch_size)
    file_micro = merge.get("train_micro_batch_size_per_gpu")
    micro = merge.settle("train_micro_batch_size_per_gpu", None, "--micro-batch-size", flags.micro_batch_size)
    accumulation = merge.get("gradient_accumulation_steps")
    if batch is None:
        # As in DeepSpeed, a file's micro-batch with no global batch beside it implies one.
        implied = micro and (accumulation or file_micro)
        batch = micro * (accumulation or 1) * ranks if implied else saved_batch or max(flags.usual_batch_size, ranks)
        if implied and saved_batch and batch != saved_batch:
            merge.notes.append(
                f"The run keeps its batch of {saved_batch} rows, where {merge.path} now implies {batch}."
            )
            batch = saved_batch
    share = -(-batch // ranks)
    if micro and accumulation and (fitting := -(-share // micro)) != accumulation:
        if saved_batch == 0 and not is_elastic():  # an elastic job may lose ranks before its first checkpoint
            where = "--batch-size" if flags.batch_size else "train_batch_size"
            raise ConfigError(
                f"{where} {batch} contradicts {merge.path}: a micro-batch of {micro} x {accumulation} accumulation "
                f"steps x {ranks} data-parallel ranks makes {micro * accumulation * ranks}. Leave one of the three out."
            )
        merge.fit("gradient_accumulation_steps", accumulation := fitting, f"so that a step still has {batch} rows")
    accumulation = accumulation or -(-share // (micro or max(1, MICRO_BATCH_TOKENS // seq_len)))
    return batch, micro or -(-share // accumulation), accumulation
