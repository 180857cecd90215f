"""From the keys as written to the settings that the engine runs on."""

from dataclasses import dataclass
from typing import Any, Literal

from shardwise.config.environment import is_elastic
from shardwise.config.moq import MoQSettings, moq_of
from shardwise.config.reader import ConfigSource, Document, read_document
from shardwise.config.schema import (
    Component,
    ExpertSettings,
    Fp16Settings,
    HalfType,
    Offload,
    Reporting,
    StepSettings,
    TrainingKeys,
)
from shardwise.config.sift import sift, validate
from shardwise.errors import ConfigError

CutBatches = Literal["always", "in training"] | None

_TOTAL, _MICRO, _STEPS = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
_EXPERTS = "expert_parallel.autoep_size"
_OLD_SWITCHES = {"offload_optimizer": "cpu_offload", "offload_param": "cpu_offload_param"}


@dataclass(frozen=True, kw_only=True)
class Config:
    """A valid config, resolved for one number of ranks."""

    raw: dict[str, Any]
    train_batch_size: int
    micro_batch_size: int
    accumulation_steps: int
    managed_accumulation: bool
    drop_last: bool
    stage: int
    tensor_size: int
    sequence_size: int
    batches_are_cut: CutBatches = None  # whether the script gives each sequence rank its own tokens
    expert_size: int
    experts: ExpertSettings
    shard_size: int  # the data ranks that share one copy of the state; a divisor of their number
    offload_optimizer: Offload
    offload_param: Offload
    gather_16bit_on_save: bool
    clip_norm: float  # 0.0 is off
    precision: HalfType | None  # None leaves the model as it is
    fp16: Fp16Settings
    autocast_dtype: HalfType | None
    accumulate_in_fp32: bool
    communicate_in_fp32: bool
    sum_gradients: bool
    optimizer: Component | None
    scheduler: Component | None
    allow_untested_optimizer: bool
    step: StepSettings
    moq: MoQSettings | None
    hybrid_engine: bool | None
    reporting: Reporting
    hints: tuple[str, ...]  # keys that were given and that we do not need


def load_config(source: ConfigSource, ranks: int) -> Config:
    """Reads and checks a config in DeepSpeed's schema: a dict, the path of an Hjson file, or base64 text."""
    if ranks < 1:
        raise ConfigError(f"The number of ranks must be positive, not {ranks}.")
    document = read_document(source)
    sifted = sift(document)
    settings = validate(document, TrainingKeys, sifted.values, lambda key: sifted.written.get(key, key))
    moq = moq_of(document, sifted.hints)
    tensor_size = _tensor_size(document, settings, ranks)
    sequence_size = _sequence_size(document, settings, ranks // tensor_size)
    data_size = ranks // (tensor_size * sequence_size)
    shard_size = _shard_size(document, settings, data_size, sequence_size, sifted.hints)
    micro, steps = _batch_sizes(document, settings, data_size, sifted.hints)
    if settings.optimizer is not None and "max_grad_norm" in settings.optimizer.params:
        key = "optimizer.params.max_grad_norm"
        raise document.error(key, f"'{key}' does not clip. Set the top-level 'gradient_clipping' instead.")
    return Config(
        raw=document.values,
        train_batch_size=micro * steps * data_size,
        micro_batch_size=micro,
        accumulation_steps=steps,
        managed_accumulation=settings.managed_gradient_accumulation,
        drop_last=settings.dataloader_drop_last,
        stage=settings.zero_optimization.stage,
        tensor_size=tensor_size,
        sequence_size=sequence_size,
        expert_size=_dividing(document, _EXPERTS, settings.expert_parallel.autoep_size, ranks // tensor_size),
        experts=settings.expert_parallel,
        shard_size=shard_size,
        offload_optimizer=_offload(document, settings, "offload_optimizer", sifted.hints),
        offload_param=_offload(document, settings, "offload_param", sifted.hints),
        gather_16bit_on_save=settings.zero_optimization.gather_16bit_weights_on_model_save,
        clip_norm=settings.gradient_clipping,
        precision=_precision(document, settings),
        fp16=settings.fp16,
        autocast_dtype=settings.torch_autocast.dtype if settings.torch_autocast.enabled else None,
        accumulate_in_fp32=settings.data_types.grad_accum_dtype == "fp32",
        communicate_in_fp32=settings.communication_data_type in (None, "fp32"),
        sum_gradients=settings.gradient_allreduce_op == "sum",
        optimizer=settings.optimizer,
        scheduler=settings.scheduler,
        allow_untested_optimizer=settings.zero_allow_untested_optimizer,
        step=settings.shardwise,
        moq=moq,
        hybrid_engine=settings.hybrid_engine.enabled,
        reporting=Reporting(**{key: getattr(settings, key) for key in Reporting.model_fields}),
        hints=tuple(dict.fromkeys(sifted.hints)),
    )


def _tensor_size(document: Document, settings: TrainingKeys, ranks: int) -> int:
    block = settings.tensor_parallel
    sizes = {"tensor_parallel.autotp_size": block.autotp_size, "tensor_parallel.tp.tp_size": block.tp.tp_size}
    key, size = max(sizes.items(), key=lambda item: item[1])
    if 1 < min(sizes.values()) < size:
        raise document.error(key, f"{' and '.join(map(repr, sizes))} differ, but are one setting. Keep one.")
    if ranks % size:
        raise document.error(
            key, f"'{key}' is {size}, which does not divide {ranks} rank(s). Use a divisor, or start more ranks."
        )
    return size


def _dividing(document: Document, key: str, size: int, ranks: int) -> int:
    if ranks % size:
        raise document.error(
            key,
            f"'{key}' is {size}, which does not divide the {ranks} rank(s) that tensor parallelism leaves. Use a "
            "divisor, or start more ranks.",
        )
    return size


def _sequence_size(document: Document, settings: TrainingKeys, ranks: int) -> int:
    size = _dividing(document, "sequence_parallel_size", max(1, settings.sequence_parallel_size), ranks)
    if settings.data_parallel_size not in (None, ranks // size):
        key = "data_parallel_size"
        raise document.error(key, f"'{key}' is {settings.data_parallel_size}, but {ranks // size} remain. Remove it.")
    return size


def _batch_sizes(document: Document, settings: TrainingKeys, ranks: int, hints: list[str]) -> tuple[int, int]:
    """The micro-batch size and the accumulation steps. Any two of the three batch keys give the third."""
    total, micro = settings.train_batch_size, settings.train_micro_batch_size_per_gpu
    steps = settings.gradient_accumulation_steps
    if total is None:
        if micro is None:
            raise document.error(_TOTAL, f"no batch size is given. Set '{_TOTAL}' or '{_MICRO}' to a number.")
        return micro, steps or 1
    if steps and is_elastic():  # it may have lost ranks, and keeps its global batch
        share = total // ranks
        fitting = share // micro if micro else divisor_from(share, steps)
        if fitting != steps:
            hints.append(f"{_STEPS} (an elastic job keeps {_TOTAL}, with {fitting} on these ranks)")
        steps = None if micro else fitting
    factors = [f"'{key}' {value}" for key, value in ((_MICRO, micro), (_STEPS, steps)) if value]
    product, known = " x ".join([*factors, f"{ranks} data-parallel rank(s)"]), (micro or 1) * (steps or 1) * ranks
    if micro and steps and total != known:
        raise document.error(_TOTAL, f"'{_TOTAL}' is {total}, but {product} is {known}. Remove one of the three keys.")
    if total % known:
        raise document.error(_TOTAL, f"'{_TOTAL}' is {total}. It should be a multiple of {known}: {product}.")
    return (micro, total // (micro * ranks)) if micro else (total // known, steps or 1)


def _precision(document: Document, settings: TrainingKeys) -> HalfType | None:
    if settings.fp16.enabled and settings.bf16.enabled:
        raise document.error("fp16.enabled", "'fp16' and 'bf16' are both enabled. Switch one off.")
    precision: HalfType | None = "fp16" if settings.fp16.enabled else "bf16" if settings.bf16.enabled else None
    for key, dtype, allowed in (
        ("communication_data_type", settings.communication_data_type, {"fp32", precision or "fp32"}),
        ("data_types.grad_accum_dtype", settings.data_types.grad_accum_dtype, {"fp32", precision or "fp32"}),
        ("data_types.param_dtype", settings.data_types.param_dtype, {precision or "fp32"}),
    ):
        if dtype is not None and dtype not in allowed:
            cause = f"{precision} is enabled" if precision else f"the {dtype} block is not enabled"
            choices = " or ".join(sorted(allowed))
            raise document.error(key, f"'{key}' is {dtype}, but {cause}. Remove the key, or set it to {choices}.")
    return precision


def _offload(document: Document, settings: TrainingKeys, name: str, hints: list[str]) -> Offload:
    zero, key = settings.zero_optimization, f"zero_optimization.{name}.device"
    block: Offload = getattr(zero, name)
    if block.device == "none" and getattr(zero, _OLD_SWITCHES[name]):
        block, key = Offload(device="cpu"), f"zero_optimization.{_OLD_SWITCHES[name]}"
    if block.device != "none" and name == "offload_param" and zero.stage != 3:
        hints.append(f"{key} (only stage 3 offloads parameters, as in DeepSpeed)")
        return Offload()
    if block.device == "nvme" and not block.nvme_path:
        raise document.error(key, f"'{key}' is nvme, but no folder is given. Set 'nvme_path' beside it.")
    return block


def _shard_size(document: Document, settings: TrainingKeys, data_size: int, sequence: int, hints: list[str]) -> int:
    """The key counts the ranks that shard the state, and so the sequence ranks too."""
    size, key = settings.zero_optimization.mics_shard_size, "zero_optimization.mics_shard_size"
    ranks = data_size * sequence
    if size < 1 or size >= ranks:  # a job that has lost hosts may have fewer ranks than a group
        return data_size
    if size % sequence:
        raise document.error(key, f"'{key}' is {size}, no multiple of the {sequence} sequence ranks. Make it one.")
    if ranks % size and is_elastic():  # larger groups, since smaller ones might not hold the state
        size = divisor_from(data_size, size // sequence) * sequence
        hints.append(f"{key} (an elastic job takes groups of {size} on these ranks)")
    if ranks % size:
        raise document.error(
            key, f"'{key}' is {size}, which does not divide {ranks} data rank(s). Use a divisor, or remove it."
        )
    return size // sequence


def divisor_from(number: int, least: int) -> int:
    """The first divisor of `number` from `least` on, or else `number` itself."""
    return next((each for each in range(least, number) if number % each == 0), number)
