"""Which class a config means, and a model of it with no values yet. Only transformers' own classes are built."""

import copy
import re
from typing import Any

import torch

from shardwise.errors import ModelError
from shardwise.materialize import OnDevice
from shardwise.models.configs import CONFIG, OWN_CODE, blaming

# A class with a tower comes before the one of its text alone, which would drop the tower's weights.
_LANGUAGE_HEADS = ("_FOR_MULTIMODAL_LM", "_FOR_IMAGE_TEXT_TO_TEXT", "_FOR_CAUSAL_LM")
_DECODER_HEADS = (*_LANGUAGE_HEADS, "_FOR_SEQUENCE_CLASSIFICATION", "")
_HEADS = ("_FOR_SEQ_TO_SEQ_CAUSAL_LM", "_FOR_MASKED_LM", *_DECODER_HEADS)


def model_classes(config: Any, name: str) -> list[Any]:
    """The classes that the config names. If it names none that exists, those that may be meant, likeliest first."""
    import transformers

    with blaming(config.to_dict(), _file_of(name)):
        named = (getattr(transformers, each, None) for each in config.architectures or ())
        classes = [cls for cls in named if isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel)]
        if not classes and not (config.architectures and getattr(config, "auto_map", None)):
            # BERT has a masked and a causal head, with the same names.
            classes = _registered(config, _DECODER_HEADS if getattr(config, "is_decoder", False) else _HEADS)
    if not classes:
        raise ModelError(f'The "architectures" of {name} name no class of transformers. {OWN_CODE}')
    return classes


def language_model_class(config: Any, name: str | None = None) -> Any:
    """The class that predicts the next token, with any vision or audio tower that the weights have."""
    classes = [] if getattr(config, "is_encoder_decoder", False) else _registered(config, _LANGUAGE_HEADS)
    if not classes or not hasattr(config.get_text_config(), "vocab_size"):  # a robot's policy puts out no tokens
        raise ModelError(
            f"{name or 'This'} is a {config.model_type} model, and this command takes causal language models. "
            "Use shardwise.initialize in a script of your own."
        )
    return next((cls for cls in classes if cls.__name__ in (config.architectures or ())), classes[0])


def build_language_model(config: Any, name: str) -> Any:
    """In fp32, on the default device."""
    return _construct(language_model_class(config, name), config, torch.float32, name)


def build_on_meta(cls: Any, config: Any, dtype: torch.dtype, name: str) -> Any:
    """With the dtypes that `from_pretrained` gives: some models keep a few weights in fp32."""
    with OnDevice(dtype):
        model = _construct(cls, config, dtype, name)
        for pattern, kept in model._get_dtype_plan(dtype).items():
            for key, tensor in model.state_dict(keep_vars=True).items():
                if tensor.is_floating_point() and re.search(pattern.replace("*", ".*"), key):
                    tensor.data = tensor.data.to(kept)
    return model


def _construct(cls: Any, config: Any, dtype: torch.dtype, name: str) -> Any:
    with blaming(config.to_dict(), _file_of(name)):
        is_text_alone = cls.config_class is config.sub_configs.get("text_config", False)
        return cls._from_config(copy.deepcopy(config.get_text_config() if is_text_alone else config), dtype=dtype)


def _registered(config: Any, heads: tuple[str, ...]) -> list[Any]:
    import transformers

    mappings = (getattr(transformers, f"MODEL{head}_MAPPING") for head in heads)
    found = (mapping[type(config)] for mapping in mappings if type(config) in mapping)
    return list(dict.fromkeys(cls for each in found for cls in (each if isinstance(each, tuple | list) else [each])))


def _file_of(name: str) -> str:
    return name if name.endswith(".json") else f"the {CONFIG} of {name}"
