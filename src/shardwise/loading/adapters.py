"""A LoRA adapter's options and tensors, in the names of the model that it goes on, and PEFT's layers for it."""

import copy
import os
import re
import sys
import warnings
from typing import Any

import torch
from torch import nn

from shardwise.checkpoint.state_dict import as_stored
from shardwise.errors import ModelError
from shardwise.loading.outline import copy_with
from shardwise.loading.stored import Renamed, open_adapter_files
from shardwise.materialize import OnDevice
from shardwise.materialize.adapters import unwrapped, without_adapters
from shardwise.materialize.conversion import is_transformers_model
from shardwise.models.source import Adapter, AdapterFiles
from shardwise.storage import Tensors
from shardwise.torch_internals import parameters_of

PREFIX = "base_model.model."
_LAYER = re.compile(r"base_model\.model\.(.+?)\.(lora_\w+(\.\w+)?|(base_layer\.)?\w+)")
_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")  # the others change the base's weights
_REFUSED = (
    *("megatron_config", "layer_replication", "alora_invocation_tokens"),
    *("arrow_config", "trainable_token_indices"),
)
_REMEDY = "Merge it into its base with PEFT, and give the merged model."


def is_adapted(model: Any) -> bool:
    """Whether it is a PEFT model, or one that PEFT's layers were put into, as by transformers' `add_adapter`."""
    return "peft" in sys.modules and bool(getattr(model, "peft_config", None))


def open_adapter(adapter: AdapterFiles, model: nn.Module) -> tuple[dict[str, Any], Tensors]:
    """The options and the tensors.

    Of some multimodal models, `AutoModelForCausalLM` builds the text model alone. An adapter that was trained on that
    has its names, which become those of the same layers in the whole model.
    """
    files = open_adapter_files(adapter)
    layers = {key: found[1] for key in files.specs if (found := _LAYER.fullmatch(key))}
    moved = _places_in_wrapper(model, set(layers.values()))
    if not moved:
        return adapter.options, files
    keys = {key: key for key in files.specs if key not in layers}
    keys |= {key.replace(PREFIX + layer, PREFIX + moved[layer], 1): key for key, layer in layers.items()}
    # By their whole names, since the tower has layers with the same endings.
    targets = sorted({moved[layer] for key, layer in layers.items() if ".lora_" in key})
    chosen = {"target_modules": targets, "exclude_modules": None, "layers_to_transform": None, "layers_pattern": None}
    return adapter.options | chosen, Renamed(files, keys)


def check_adapter(adapter: AdapterFiles) -> None:
    """That PEFT can rebuild it on a base with no values yet."""
    options, file = adapter.options, adapter.config_file
    if options.get("peft_type") != "LORA":
        raise ModelError(f"{file} has peft_type {options.get('peft_type')!r}, and not 'LORA'. {_REMEDY}")
    refused = [name for name in _REFUSED if options.get(name)]
    if options.get("init_lora_weights", True) not in _KEEP_THE_BASE:
        refused.append("init_lora_weights")
    if refused:
        raise ModelError(f"{file} sets {refused[0]}, which shardwise cannot follow. {_REMEDY}")
    open_adapter_files(adapter).close()


def with_layers_of(adapter: Adapter, model: Any) -> Any:
    """`model`, which is on meta, as a PEFT model that the adapter can fill."""
    import peft

    check_adapter(adapter)
    options, files = open_adapter(adapter, model)
    files.close()
    options = options | {"init_lora_weights": True, "inference_mode": True, "task_type": None}
    try:
        with OnDevice(torch.float32), warnings.catch_warnings(action="ignore"):  # of what matters only in training
            model = peft.get_peft_model(model, peft.PeftConfig.from_peft_type(**options))
            _settle_ties(model)
    except Exception as error:  # PEFT raises many kinds
        cause = " ".join(str(error).split())[:300]
        raise ModelError(
            f"{adapter.config_file} does not fit its base {adapter.base.name}: {cause} Correct the file."
        ) from error
    return model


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
    return {prefix_of(model) + key: tensor for key, tensor in tensors.items()}


def prefix_of(model: Any) -> str:
    import peft

    return "" if isinstance(model, peft.PeftModel | peft.PeftMixedModel) else PREFIX


def _local_folder(name: str | None, revision: str | None) -> str | None:
    from huggingface_hub import try_to_load_from_cache

    if not name or os.path.isfile(os.path.join(name, "config.json")):
        return name
    try:
        cached = try_to_load_from_cache(name, "config.json", revision=revision)
    except ValueError:  # it is no hub id
        return None
    return os.path.dirname(cached) if isinstance(cached, str) else None


def _settle_ties(model: nn.Module) -> None:
    """With `ensure_weight_tying`, PEFT makes the head's factors views of the embedding's. Its files hold both."""
    for name, module in model.named_modules():
        for key, param in parameters_of(module).items():
            if param is not None and ".lora_" in f"{name}.{key}":
                parameters_of(module)[key] = nn.Parameter(torch.zeros(param.shape), requires_grad=False)
        if isinstance(module, nn.Linear):  # and its tied copy of a head has these two the wrong way round
            module.out_features, module.in_features = module.weight.shape


def _places_in_wrapper(model: nn.Module, layers: set[str]) -> dict[str, str]:
    """Empty unless the layers are a text model's, and `model` holds that under another name."""
    plain: Any = unwrapped(model)
    if not is_transformers_model(plain) or plain.config.get_text_config() is plain.config:
        return {}
    if layers <= (known := without_adapters(model, []).modules):
        return {}
    names = {module: name for name, module in plain.named_modules()}
    decoder = plain.get_decoder()
    tops = {"model": names.get(getattr(decoder, "model", decoder)), "lm_head": names.get(plain.get_output_embeddings())}
    moved = {layer: f"{tops.get(top := layer.partition('.')[0])}{layer.removeprefix(top)}" for layer in layers}
    return moved if set(moved.values()) <= known else {}
