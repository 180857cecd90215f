"""Writing a PEFT model's adapters as its `save_pretrained` does, from whole tensors that come one at a time."""

from __future__ import annotations

import copy
import os
import sys
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardwise.checkpoint.export import check_dtype
from shardwise.checkpoint.outline import Outline, copy_with
from shardwise.checkpoint.staging import ADAPTER_CONFIG, ADAPTER_WEIGHTS, FetchQueue, staging_in
from shardwise.errors import ConfigError, ModelError
from shardwise.layout import Shape
from shardwise.storage import SafetensorsWriter, TensorSpec
from shardwise.storage.durable import sync
from shardwise.storage.folder import find_weights
from shardwise.storage.safetensors import writing

_PREFIX = "base_model.model."


def is_adapted(model: Any) -> bool:
    """Whether it is a PEFT model, or one that PEFT's layers were put into, as by transformers' `add_adapter`."""
    return "peft" in sys.modules and bool(getattr(model, "peft_config", None))


def export_adapters(
    model: nn.Module,
    folder: str | os.PathLike[str],
    fetch: Callable[[str], torch.Tensor],
    *,
    writer: bool,
    dtype: torch.dtype | None = None,
    shapes: Mapping[int, Shape] | None = None,
    base: str | None = None,
) -> None:
    """Called like `export_model`."""
    check_dtype(dtype)
    outline = Outline(model, shapes)
    wrapped = _with_computed_inputs(outline, fetch)
    configs = {name: _saved_config(wrapped, config, base) for name, config in wrapped.peft_config.items()}
    if odd := [name for name in configs if Path(name).name != name]:
        raise ConfigError(f"The adapter's name {odd[0]!r} cannot be a folder's. Give it one without slashes.")
    files = {name: adapter_tensors(wrapped, name, config.base_model_name_or_path) for name, config in configs.items()}
    _add_trained_base(wrapped, files)
    order = [outline.names[tensor] for tensors in files.values() for tensor in tensors.values() if tensor.is_meta]

    def spec_of(tensor: torch.Tensor) -> TensorSpec:
        casts = dtype is not None and tensor.is_floating_point() and not any(tensor is b for b in buffers)
        return TensorSpec(tuple(tensor.shape), dtype if dtype is not None and casts else tensor.dtype)

    buffers = list(wrapped.buffers())
    with FetchQueue(order, fetch) as queue:
        if not writer:
            return
        if os.path.isdir(folder) and (found := find_weights(Path(folder))):
            raise ConfigError(
                f"{found} exists, and transformers would load an adapter beside it on top of it. Export the adapter "
                "into another folder."
            )
        with staging_in(Path(folder)) as staging:
            for name, tensors in files.items():
                place, specs = _place(staging, name), {key: spec_of(tensor) for key, tensor in tensors.items()}
                with writing(Path(folder)):
                    configs[name].save_pretrained(str(place))
                with SafetensorsWriter(place / ADAPTER_WEIGHTS, specs, {"format": "pt"}) as file:
                    for key, tensor in tensors.items():
                        value = queue.fetch(outline.names[tensor]) if tensor.is_meta else tensor.detach().cpu()
                        file.write(key, value.to(specs[key].dtype))
                        del value
            with writing(Path(folder)):
                _publish(staging, Path(folder), list(files))


def adapter_tensors(model: Any, adapter: str, base: str | None = None) -> dict[str, torch.Tensor]:
    """What PEFT saves of an outline's adapter, by key. `base` tells whether the embeddings were resized."""
    import peft

    config = model.peft_config[adapter]
    model = copy_with(model, lambda param: param)
    asking = copy.copy(config)
    asking.base_model_name_or_path = _local_folder(base)  # PEFT would ask the hub, on every rank
    model.peft_config = {**model.peft_config, adapter: asking}
    with warnings.catch_warnings(action="ignore"):  # it announces that it saves the embeddings
        tensors = peft.get_peft_model_state_dict(model, model.state_dict(keep_vars=True), adapter)
    if any(tensor.is_meta and not isinstance(tensor, nn.Parameter) for tensor in tensors.values()):
        raise ModelError(
            f"The adapter {adapter!r} is saved as a function of the base model's weights, which export does not "
            "gather. Call save_pretrained inside `with shardwise.zero.GatheredParameters(...)`."
        )
    return {_prefix(model) + key: tensor for key, tensor in tensors.items()}


def _prefix(model: Any) -> str:
    import peft

    return "" if isinstance(model, peft.PeftModel | peft.PeftMixedModel) else _PREFIX


def _with_computed_inputs(outline: Outline, fetch: Callable[[str], torch.Tensor]) -> Any:
    """Methods other than LoRA may compute what they save, such as a prompt. So their own weights get values."""
    from peft.mapping import PEFT_TYPE_TO_PREFIX_MAPPING

    model: Any = outline.model
    marks = [
        "prompt_encoder." if config.is_prompt_learning else PEFT_TYPE_TO_PREFIX_MAPPING[config.peft_type]
        for config in model.peft_config.values()
        if config.peft_type != "LORA"
    ]

    def filled(param: nn.Parameter) -> nn.Parameter:
        if not any(mark in outline.names[param] for mark in marks):
            return param
        return nn.Parameter(fetch(outline.names[param]).to(param.dtype), requires_grad=False)

    return copy_with(model, filled)


def _add_trained_base(model: Any, files: dict[str, dict[str, torch.Tensor]]) -> None:
    """PEFT leaves out base weights that the user unfroze, which loses their training. But it does load them."""
    saved = {tensor for tensors in files.values() for tensor in tensors.values()}
    for name, param in model.named_parameters():
        if param.requires_grad and param not in saved:
            for tensors in files.values():
                tensors[_prefix(model) + name] = param


def _saved_config(model: Any, config: Any, base: str | None) -> Any:
    inner = model if _prefix(model) else model.base_model if config.is_prompt_learning else model.base_model.model
    config = copy.copy(config)
    config.inference_mode = True
    config.base_model_name_or_path = base or config.base_model_name_or_path or vars(inner).get("name_or_path") or None
    if config.task_type is None:
        config.auto_mapping = {"base_model_class": type(inner).__name__, "parent_library": type(inner).__module__}
    for name, value in vars(config).items():
        if isinstance(value, set):  # its order changes from process to process
            setattr(config, name, sorted(value))
    return config


def _local_folder(name: str | None) -> str | None:
    from huggingface_hub import try_to_load_from_cache

    if not name or os.path.isfile(os.path.join(name, "config.json")):
        return name
    try:
        cached = try_to_load_from_cache(name, "config.json")
    except ValueError:  # it is no hub id
        return None
    return os.path.dirname(cached) if isinstance(cached, str) else None


def _place(folder: Path, adapter: str) -> Path:
    return folder if adapter == "default" else folder / adapter


def _publish(staging: Path, folder: Path, adapters: list[str]) -> None:
    """Only renames are left. Readers start from the config, so it goes first and comes last."""
    for adapter in adapters:
        _place(folder, adapter).mkdir(exist_ok=True)
        for name in (ADAPTER_WEIGHTS, ADAPTER_CONFIG):
            sync(_place(staging, adapter) / name)
    for adapter in adapters:
        place = _place(folder, adapter)
        (place / ADAPTER_CONFIG).unlink(missing_ok=True)
        for name in (ADAPTER_WEIGHTS, ADAPTER_CONFIG):
            (_place(staging, adapter) / name).replace(place / name)
        sync(place)
    sync(folder)
