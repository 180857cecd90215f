"""From the content of a config.json to a model on meta. Only transformers' own classes are built."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from shardwise.errors import ModelError
from shardwise.materialize.conversion import is_transformers_model
from shardwise.materialize.on_device import OnDevice
from shardwise.storage import Tensors

# For a config that names no class, as one that was never saved with its model.
_HEADS = ("_FOR_SEQ_TO_SEQ_CAUSAL_LM", "_FOR_MASKED_LM", "_FOR_CAUSAL_LM", "_FOR_SEQUENCE_CLASSIFICATION", "")
_OWN_CODE = "Code that comes with a model is never run here: build the model yourself, and give its weights separately."


def parse_config(content: dict[str, Any], source: str) -> Any:
    import transformers

    kind = content.get("model_type")
    if not isinstance(kind, str):
        raise ModelError(f'The config of {source} has no "model_type". Give a Hugging Face model.')
    if kind not in transformers.CONFIG_MAPPING:
        raise ModelError(f"{source} is a {kind} model, which this version of transformers lacks. {_OWN_CODE}")
    with _building(source):
        content = transformers.PreTrainedConfig._decode_special_floats(copy.deepcopy(content))
        if kind == "mistral" and "layer_types" in content:  # transformers' Auto classes take this for Ministral
            kind, names = "ministral", content.get("architectures") or ()
            content |= {"model_type": kind, "architectures": [name.replace("Mistral", "Ministral") for name in names]}
        config = transformers.CONFIG_MAPPING[kind].from_dict(content)
    # A config can ask for kernels that are fetched from the hub.
    config._attn_implementation = "eager" if config._attn_implementation == "eager" else None
    config._experts_implementation = None
    return config


def model_classes(config: Any, source: str) -> list[Any]:
    """The classes that the config names. If it names none that exists, those that may be meant, likeliest first."""
    import transformers

    with _building(source):
        named = (getattr(transformers, name, None) for name in config.architectures or ())
        classes = [cls for cls in named if isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel)]
        if not classes and not (config.architectures and getattr(config, "auto_map", None)):
            # BERT has a masked and a causal head, with the same names.
            heads = _HEADS[2:] if getattr(config, "is_decoder", False) else _HEADS
            mappings = (getattr(transformers, f"MODEL{head}_MAPPING") for head in heads)
            classes = [mapping[type(config)] for mapping in mappings if type(config) in mapping]
    if not classes:
        raise ModelError(f'The "architectures" of {source} name no class of transformers. {_OWN_CODE}')
    return classes


def build_on_meta(cls: Any, config: Any, dtype: torch.dtype, source: str) -> Any:
    """With the dtypes that `from_pretrained` gives: some models keep a few weights in fp32."""
    with _building(source), OnDevice(dtype):
        model = cls._from_config(copy.deepcopy(config), dtype=dtype)
        for pattern, kept in model._get_dtype_plan(dtype).items():
            for name, tensor in model.state_dict(keep_vars=True).items():
                if tensor.is_floating_point() and re.search(pattern.replace("*", ".*"), name):
                    tensor.data = tensor.data.to(kept)
    return model


def adopt_generation_config(model: Any, files: Tensors) -> None:
    """Take the stop tokens and sampling settings that come with the weights, unless the user has set others."""
    if not (is_transformers_model(model) and model.can_generate()):
        return
    kind = type(model.generation_config)
    if model.generation_config != kind.from_model_config(model.config):
        return
    if (content := files.companion("generation_config.json")) is not None:
        try:
            model.generation_config = kind.from_dict(content)
        except (TypeError, ValueError) as error:
            raise ModelError(
                f"The generation_config.json of {files.path} is not valid: {error}. Fix or delete it."
            ) from error


@contextmanager
def _building(source: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # transformers raises many kinds
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        raise ModelError(f"Cannot build the model that {source} describes: {cause}. Correct its config.") from error
