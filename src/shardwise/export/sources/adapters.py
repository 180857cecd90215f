"""What PEFT's `save_pretrained` would save of a model's adapters, worked out with no base weight at hand."""

import copy
import json
import os
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from shardwise.checkpoint.contents import SavedAdapter
from shardwise.checkpoint.matching import logical_name
from shardwise.errors import ModelError
from shardwise.export.model import ExportedModel, Fetch, FetchQueue, LazyTensor
from shardwise.layout import Shape
from shardwise.loading.adapters import adapter_tensors, prefix_of
from shardwise.loading.outline import MetaCopy, copy_with
from shardwise.materialize.precision import kept_in_float32
from shardwise.storage import TensorSpec


def from_adapters(
    model: nn.Module,
    fetch: Fetch,
    dtype: torch.dtype | None,
    shapes: Mapping[int, Shape] | None,
    base: str | None,
    trained: Collection[str],
) -> ExportedModel:
    """Their base model is `base`, or else the one in the model's config."""
    outline, queue = MetaCopy(model, shapes), FetchQueue(fetch)
    wrapped = _with_computed_inputs(outline, fetch)
    configs, files = _contents(wrapped, outline, base, trained)
    wide = kept_in_float32(model, dtype)
    uncast = {*wrapped.buffers(), *(tensor for tensor, name in outline.names.items() if name in wide)}
    tensors, adapters = {}, {name: SavedAdapter(config, {}) for name, config in configs.items()}
    for adapter, file in files.items():
        for key, tensor in file.items():
            name = adapters[adapter].tensors[key] = outline.names.get(tensor, f"{adapter}/{key}")  # else it is computed
            cast = dtype if dtype is not None and tensor.is_floating_point() and tensor not in uncast else tensor.dtype
            make = queue.add(name) if tensor.is_meta else tensor.detach
            tensors[name] = LazyTensor(TensorSpec(tuple(tensor.shape), cast), make)
    return ExportedModel(tensors, model, adapters=adapters, gathering=queue)


def describe_adapters(
    model: nn.Module, shapes: Mapping[int, Shape], base: str | None, trained: Collection[str]
) -> dict[str, SavedAdapter]:
    """What `from_adapters` would give, for a checkpoint to record."""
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
                tensors[prefix_of(model) + name] = param
    return configs, files


def _with_computed_inputs(outline: MetaCopy, fetch: Fetch) -> Any:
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
    inner = model if prefix_of(model) else model.base_model if config.is_prompt_learning else model.base_model.model
    config = copy.copy(config)
    config.inference_mode = True
    if base is not None and not os.path.isabs(base) and "@" in base:
        base, _, config.revision = base.partition("@")
    config.base_model_name_or_path = base or config.base_model_name_or_path or vars(inner).get("name_or_path") or None
    if config.task_type is None:
        config.auto_mapping = {"base_model_class": type(inner).__name__, "parent_library": type(inner).__module__}
    return json.loads(json.dumps(config.to_dict(), default=sorted))  # a set's order changes from process to process
