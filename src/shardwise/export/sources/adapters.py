"""Writing a PEFT model's adapters as its `save_pretrained` does, from whole tensors that come one at a time."""

from __future__ import annotations

import copy
import json
import os
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardwise.checkpoint.contents import SavedAdapter
from shardwise.checkpoint.matching import logical_name
from shardwise.checkpoint.state_dict import as_stored
from shardwise.errors import ConfigError, ModelError
from shardwise.export.model import FetchQueue
from shardwise.export.publishing import Folder, as_destination, publishing
from shardwise.export.writers.huggingface import Batch, check_dtype, write_file
from shardwise.layout import Shape
from shardwise.loading.outline import MetaCopy, copy_with
from shardwise.materialize.precision import kept_in_float32
from shardwise.models import Companions
from shardwise.models.adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS, record_base_bits
from shardwise.storage import TensorSpec
from shardwise.storage.destination import Destination

_PREFIX = "base_model.model."


def is_adapted(model: Any) -> bool:
    """Whether it is a PEFT model, or one that PEFT's layers were put into, as by transformers' `add_adapter`."""
    return "peft" in sys.modules and bool(getattr(model, "peft_config", None))


def export_adapters(
    model: nn.Module,
    folder: Folder,
    fetch: Callable[[str], torch.Tensor],
    *,
    writer: bool,
    dtype: torch.dtype | None = None,
    shapes: Mapping[int, Shape] | None = None,
    base: str | None = None,
    companions: Companions | None = None,
    trained: Collection[str] = (),
) -> None:
    """Called like `export_model`. `trained` names weights that training has moved, even if they are frozen now."""
    check_dtype(dtype)
    outline = MetaCopy(model, shapes)
    wrapped = _with_computed_inputs(outline, fetch)
    configs, files = _contents(wrapped, outline, base, trained)
    order = [outline.names[tensor] for tensors in files.values() for tensor in tensors.values() if tensor.is_meta]
    wide = kept_in_float32(model, dtype)
    uncast = {*wrapped.buffers(), *(tensor for tensor, name in outline.names.items() if name in wide)}

    def batch_of(key: str, tensor: torch.Tensor) -> Batch:
        cast = dtype if dtype is not None and tensor.is_floating_point() and tensor not in uncast else tensor.dtype
        spec = TensorSpec(tuple(tensor.shape), cast)
        return Batch({key: spec}, lambda: {key: queue.fetch(outline.names[tensor]) if tensor.is_meta else tensor})

    with FetchQueue(order, fetch) as queue:
        if writer:
            batches = {name: [batch_of(*item) for item in tensors.items()] for name, tensors in files.items()}
            write_adapters(as_destination(folder), configs, batches, companions)


def write_adapters(
    destination: Destination,
    configs: Mapping[str, Mapping[str, Any]],
    batches: Mapping[str, list[Batch]],
    companions: Companions | None,
    base_bits: int | None = None,
) -> None:
    """`configs` and `batches` are by the adapter's name. `base_bits` is the width of a QLoRA run's base."""
    _check_names(configs)
    with publishing(destination, companions, adapter=True) as staging:
        if base_bits is not None:
            record_base_bits(staging, base_bits)
        for name, config in configs.items():
            place = staging if name == "default" else staging / name
            place.mkdir(exist_ok=True)
            text = json.dumps(dict(sorted(config.items())), indent=2)  # the order of patterns within it matters
            (place / ADAPTER_CONFIG).write_text(text, encoding="utf-8")
            write_file(place / ADAPTER_WEIGHTS[0], batches[name])


def describe_adapters(
    model: nn.Module, shapes: Mapping[int, Shape], base: str | None, trained: Collection[str]
) -> dict[str, SavedAdapter]:
    """What `export_adapters` would write, with logical names in place of values."""
    outline = MetaCopy(model, shapes)
    names = {buffer: name for name, buffer in model.named_buffers()} | outline.names
    if any(config.is_prompt_learning for config in outline.model.peft_config.values()):  # type: ignore[operator, union-attr]
        raise ModelError("A learned prompt is saved as its encoder computes it.")
    configs, files = _contents(outline.model, outline, base, trained)
    if computed := [key for tensors in files.values() for key, tensor in tensors.items() if tensor not in names]:
        raise ModelError(f"{computed[0]} is computed as the adapter is saved.")
    return {
        name: SavedAdapter(configs[name], {key: logical_name(names[tensor]) for key, tensor in tensors.items()})
        for name, tensors in files.items()
    }


def _contents(
    model: Any, outline: MetaCopy, base: str | None, trained: Collection[str]
) -> tuple[dict[str, dict[str, Any]], dict[str, dict[str, torch.Tensor]]]:
    """By adapter, the content of its config and of its file."""
    configs = {name: _saved_config(model, config, base) for name, config in model.peft_config.items()}
    files = {
        name: adapter_tensors(model, name, config["base_model_name_or_path"], config["revision"])
        for name, config in configs.items()
    }
    # PEFT leaves out base weights that the user unfroze, which loses their training. But it does load them.
    saved = {tensor for tensors in files.values() for tensor in tensors.values()}
    for name, param in model.named_parameters():
        if (param.requires_grad or outline.names.get(param) in trained) and param not in saved:
            for tensors in files.values():
                tensors[_prefix(model) + name] = param
    return configs, files


def _check_names(adapters: Iterable[str]) -> None:
    if odd := [name for name in adapters if Path(name).name != name or name in ("", "..") or "\0" in name]:
        raise ConfigError(f"The adapter's name {odd[0]!r} cannot be a folder's. Give it one without slashes.")


def adapter_tensors(
    model: Any, adapter: str, base: str | None = None, revision: str | None = None
) -> dict[str, torch.Tensor]:
    """What PEFT saves of an outline's adapter, by key. `base` tells whether the embeddings were resized."""
    import peft

    config = model.peft_config[adapter]
    model = copy_with(model, lambda param: param)
    asking = copy.copy(config)
    asking.base_model_name_or_path = _local_folder(base, revision)  # PEFT would ask the hub, on every rank
    model.peft_config = {**model.peft_config, adapter: asking}
    with warnings.catch_warnings(action="ignore"):  # it announces that it saves the embeddings
        tensors = peft.get_peft_model_state_dict(model, model.state_dict(keep_vars=True), adapter)
    tensors = {key: tensors[key] for key in as_stored(tensors)}
    if any(tensor.is_meta and not isinstance(tensor, nn.Parameter) for tensor in tensors.values()):
        raise ModelError(
            f"The adapter {adapter!r} is saved as a function of the base model's weights, which export does not "
            "gather. Call save_pretrained inside `with shardwise.zero.GatheredParameters(...)`."
        )
    return {_prefix(model) + key: tensor for key, tensor in tensors.items()}


def _prefix(model: Any) -> str:
    import peft

    return "" if isinstance(model, peft.PeftModel | peft.PeftMixedModel) else _PREFIX


def _with_computed_inputs(outline: MetaCopy, fetch: Callable[[str], torch.Tensor]) -> Any:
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


def _saved_config(model: Any, config: Any, base: str | None) -> dict[str, Any]:
    inner = model if _prefix(model) else model.base_model if config.is_prompt_learning else model.base_model.model
    config = copy.copy(config)
    config.inference_mode = True
    if base is not None and not os.path.isabs(base) and "@" in base:
        base, _, config.revision = base.partition("@")
    config.base_model_name_or_path = base or config.base_model_name_or_path or vars(inner).get("name_or_path") or None
    if config.task_type is None:
        config.auto_mapping = {"base_model_class": type(inner).__name__, "parent_library": type(inner).__module__}
    return json.loads(json.dumps(config.to_dict(), default=sorted))  # a set's order changes from process to process


def _local_folder(name: str | None, revision: str | None) -> str | None:
    from huggingface_hub import try_to_load_from_cache

    if not name or os.path.isfile(os.path.join(name, "config.json")):
        return name
    try:
        cached = try_to_load_from_cache(name, "config.json", revision=revision)
    except ValueError:  # it is no hub id
        return None
    return os.path.dirname(cached) if isinstance(cached, str) else None
