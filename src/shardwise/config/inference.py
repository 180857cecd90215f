"""The settings of `init_inference`, in DeepSpeed's schema. Every key takes effect, is a hint, or is an error."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from shardwise.config import quantization
from shardwise.config.catalog import Refusal, keys_under
from shardwise.config.reader import ConfigSource, Document, read_document
from shardwise.config.schema import short_dtype_name
from shardwise.config.sift import is_comment, leaves
from shardwise.config.spelling import nearest
from shardwise.errors import ConfigError

_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "bfloat": "bfloat16", "auto": None}
_DTYPES |= dict.fromkeys(("fp64", "float64", "double"), "float64")
_SIZE, _SWITCH = "tensor_parallel.tp_size", "tensor_parallel.enabled"
_EXPERT_SIZE = "moe.ep_size"

_OTHER_SPELLINGS = {
    "tp": "tensor_parallel",
    "mp_size": _SIZE,
    "mpu": "tensor_parallel.mpu",
    "injection_dict": "injection_policy",
    "ckpt_config": "checkpoint_config",
    "checkpoint_config.checkpoint_dir": "checkpoint",
    "checkpoint_config.base_dir": "base_dir",
    "checkpoint_config.save_mp_checkpoint_path": "save_mp_checkpoint_path",
    "ep_size": "moe.ep_size",
    "moe.expert_group": "moe.ep_group",
    **dict.fromkeys(("ep_group", "expert_group"), "moe.ep_group"),
    **dict.fromkeys(("ep_mp_group", "expert_mp_group"), "moe.ep_mp_group"),
}
_HINTS = quantization.HINTS + keys_under(
    "",
    """
    replace_with_kernel_inject kernel_inject replace_method use_triton triton_autotune
    triangular_masking tm keep_module_on_host set_empty_params return_tuple training_mp_size transposed_mode config args
    max_out_tokens max_tokens min_out_tokens min_tokens tensor_parallel.tp_grain_size moe_experts moe_type
    moe.enabled moe.moe_experts moe.num_experts moe.type
    """,
)


def _is_set(value: Any) -> bool:
    return value is not None


_OWN_GROUPS = Refusal("process groups of your own", "Remove it: tp_size adjacent ranks form each group.", _is_set)
_REFUSALS = {
    "tensor_parallel.mpu": _OWN_GROUPS,
    "tensor_parallel.tp_group": _OWN_GROUPS,
    "moe.ep_group": _OWN_GROUPS,
    "moe.ep_mp_group": _OWN_GROUPS,
    **quantization.REFUSALS,
    "zero": Refusal("ZeRO at inference", "Remove it; tp_size spreads the weights over the ranks."),
    "save_mp_checkpoint_path": Refusal(
        "a copy of the weights for one tp_size", "Remove it: each rank reads only its own cuts of any checkpoint.", bool
    ),
    "injection_policy_tuple": Refusal("names with no class", "Use injection_policy={Block: (names)}.", bool),
}


def _dtype(value: Any) -> str | None:
    name = short_dtype_name(value).strip()
    if name in _DTYPES:
        return _DTYPES[name]
    if name in quantization.WIDTHS:
        return name
    raise ValueError(
        "use float32, bfloat16, float16, float64 or int2 to int8, or leave it out to keep the model's own."
    )


def _count(value: Any) -> int:
    if isinstance(value, bool) or not str(value).strip().isdecimal() or int(value) < 1:
        raise ValueError("it must be a whole number of ranks, 1 or more.")
    return int(value)


def _instance_of(kinds: Any, description: str) -> Callable[[Any], Any]:
    def check(value: Any) -> Any:
        if not isinstance(value, kinds):
            raise ValueError(f"it must be {description}.")
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    return check


_READERS: dict[str, Callable[[Any], Any]] = {
    "dtype": _dtype,
    **quantization.READERS,
    _SIZE: _count,
    _EXPERT_SIZE: _count,
    _SWITCH: quantization.switch,
    "enable_cuda_graph": quantization.switch,
    "checkpoint": _instance_of(str | os.PathLike | Mapping, "a hub id, a path, or the dict of a checkpoint JSON"),
    "base_dir": _instance_of(str | os.PathLike, "a path"),
    "injection_policy": _instance_of(Mapping, "a dict such as {Block: ('attention.out', 'mlp.down')}"),
}
_BLOCKS = ("tensor_parallel", "moe", "checkpoint_config", *quantization.BLOCKS)
_KNOWN = (*_READERS, *_BLOCKS, *_REFUSALS, *_HINTS, *_OTHER_SPELLINGS)


@dataclass(frozen=True)
class InferenceConfig:
    dtype: str | None  # the name of a floating dtype of torch; None keeps the model's own, or quantizes
    quantization: quantization.Quantization | None
    tensor_size: int
    checkpoint: str | Mapping[str, Any] | None
    base_dir: str | None
    injection_policy: Mapping[Any, Any] | None
    cuda_graph: bool
    hints: tuple[str, ...]


def load_inference_config(source: ConfigSource | None, keywords: Mapping[str, Any]) -> InferenceConfig:
    config = read_document({} if source is None else source, example='{"dtype": "auto"}')
    values: dict[str, Any] = {}
    seen: dict[str, tuple[str, Any]] = {}  # each key: how it was written, and its value
    for document in (config, Document(dict(keywords), "init_inference")):
        for key, written, value in leaves(document.values, _BLOCKS, _OTHER_SPELLINGS):
            if key in ("moe", "quant") and isinstance(value, bool):
                key, written = f"{key}.enabled", f"{written}.enabled"
            if value is None and (key in _READERS or key in _BLOCKS):
                continue
            if key in _READERS:
                value = values[key] = _read(document, key, written, value)
            else:
                _check_hint(document, key, written, value)
            earlier, earlier_value = seen.setdefault(key, (written, value))
            if earlier_value != value:
                raise document.error(
                    written, f"{written}={value!r} contradicts {earlier}={earlier_value!r}, given before it. Keep one."
                )
    if values.get("base_dir") and not values.get("checkpoint"):
        raise ConfigError("base_dir says where the files of a checkpoint are, but there is no checkpoint=. Give both.")
    quantized = quantization.quantization_of(values)
    effective = _READERS.keys() - (() if quantized else quantization.READERS)
    hints = [written for key, (written, _) in seen.items() if key not in effective]
    switched_off = values.get(_SWITCH) is False
    sizes = {1 if switched_off else values.get(_SIZE, 1), values.get(_EXPERT_SIZE, 1)}
    if len(sizes - {1}) > 1:
        raise ConfigError("tp_size and ep_size differ, but one group splits both the layers and the experts. Keep one.")
    return InferenceConfig(
        dtype=None if quantized else values.get("dtype"),
        quantization=quantized,
        tensor_size=max(sizes),
        checkpoint=values.get("checkpoint"),
        base_dir=values.get("base_dir") or None,
        injection_policy=values.get("injection_policy") or None,
        cuda_graph=values.get("enable_cuda_graph", False),
        hints=(*hints, *([seen[_SIZE][0]] if switched_off and _SIZE in seen else [])),
    )


def _read(document: Document, key: str, written: str, value: Any) -> Any:
    try:
        return _READERS[key](value)
    except ValueError as error:
        raise document.error(written, f"'{written}' is {value!r}, but {error}") from None


def _check_hint(document: Document, key: str, written: str, value: Any) -> None:
    name = key.rpartition(".")[2]
    if key in _BLOCKS:
        example = ' such as {"tp_size": 2}' if key == "tensor_parallel" else ""
        raise document.error(written, f"'{written}' must be a block{example}, not {value!r}.")
    if key in _REFUSALS and _REFUSALS[key].is_on(value):
        raise document.error(written, _REFUSALS[key].message(written))
    if key not in _HINTS and key not in _REFUSALS and not is_comment(name):
        by_last_name = {known.rpartition(".")[2]: known for known in reversed(_KNOWN)}
        match = nearest(name, by_last_name)
        remedy = f"Did you mean '{by_last_name[match]}'?" if match else "Remove it."
        raise document.error(written, f"unknown key '{written}'. {remedy}")
