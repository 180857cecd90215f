"""From the keys as written to the settings that the engine runs on."""

from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from shardwise.config.environment import is_elastic
from shardwise.config.moq import MoQSettings, moq_of
from shardwise.config.placement import divisor_from, offload_of, shard_size_of
from shardwise.config.reader import ConfigSource, Document, read_document
from shardwise.config.schema import Component, Fp16Settings, HalfType, Offload, Settings
from shardwise.config.sift import Sifted, explain, sift
from shardwise.errors import ConfigError

_TOTAL, _MICRO, _STEPS = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"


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
    moq: MoQSettings | None
    hints: tuple[str, ...]  # keys that were given and that we do not need


def load_config(source: ConfigSource, ranks: int) -> Config:
    """Reads and checks a config in DeepSpeed's schema: a dict, the path of an Hjson file, or base64 text."""
    if ranks < 1:
        raise ConfigError(f"The number of ranks must be positive, not {ranks}.")
    document = read_document(source)
    sifted = sift(document)
    settings = _validate(document, sifted)
    moq = moq_of(document, sifted.hints)
    tensor_size = _tensor_size(document, settings, ranks)
    data_size = ranks // tensor_size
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
        shard_size=shard_size_of(document, settings, data_size, sifted.hints),
        offload_optimizer=offload_of(document, settings, "offload_optimizer"),
        offload_param=offload_of(document, settings, "offload_param"),
        gather_16bit_on_save=settings.zero_optimization.gather_16bit_weights_on_model_save,
        clip_norm=settings.gradient_clipping,
        precision=_precision(document, settings),
        fp16=settings.fp16,
        autocast_dtype=settings.torch_autocast.dtype if settings.torch_autocast.enabled else None,
        accumulate_in_fp32=settings.data_types.grad_accum_dtype == "fp32",
        communicate_in_fp32=settings.communication_data_type == "fp32",
        sum_gradients=settings.gradient_allreduce_op == "sum",
        optimizer=settings.optimizer,
        scheduler=settings.scheduler,
        allow_untested_optimizer=settings.zero_allow_untested_optimizer,
        moq=moq,
        hints=tuple(dict.fromkeys(sifted.hints)),
    )


def _validate(document: Document, sifted: Sifted) -> Settings:
    try:
        return Settings.model_validate(sifted.values)
    except ValidationError as errors:
        error = errors.errors()[0]
        key = ".".join(map(str, error["loc"]))
        raise explain(document, sifted.written.get(key, key), error) from None


def _tensor_size(document: Document, settings: Settings, ranks: int) -> int:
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


def _batch_sizes(document: Document, settings: Settings, ranks: int, hints: list[str]) -> tuple[int, int]:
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


def _precision(document: Document, settings: Settings) -> HalfType | None:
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
