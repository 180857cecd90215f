"""Which differences between a model and its weights are harmless, and which are errors."""

import copy
import re
from collections.abc import Collection, Iterable
from typing import Any

from torch import nn

from shardwise.errors import ModelError
from shardwise.materialize.adapters import Base, unwrapped
from shardwise.materialize.conversion import is_transformers_model
from shardwise.storage import Tensors
from shardwise.storage.scaled import METHODS
from shardwise.torch_internals import buffers_of, children_of, parameters_of

# Masks, positions and frequencies that older versions of transformers saved, and that models now compute.
_STALE = r"(^|\.)(position_ids|inv_freq|masked_bias|(attn|attention)\.(bias|causal_mask))$"
_COUNTER = r"(^|\.)num_batches_tracked$"  # absent from old files, and `load_state_dict` accepts that
_POOLER = r"(^|\.)pooler\."  # inside the backbone, but only some tasks have it
_USUAL_HEADS = ("lm_head", "embed_out", "cls", "classifier", "pre_classifier", "score", "qa_outputs")


class Tolerance:
    """A plain module must match its weights exactly. A transformers model may differ from them in its task head.

    For `inference` nothing may be left to a random start, since no training follows.
    """

    def __init__(self, bare: Base, files: Tensors, loaded: Collection[str], inference: bool) -> None:
        model: Any = bare.model
        self._inference = inference
        self._has_heads = is_transformers_model(model)
        self._ignored_missing, self._ignored_surplus = [_COUNTER], [_COUNTER]
        self._optional: list[str] = []
        if not self._has_heads:
            return
        self._optional = [*(model._keys_to_ignore_on_load_missing or ())]
        self._ignored_missing += [f"^{re.escape(name)}$" for name in model._keys_to_ignore_on_save or ()]
        self._ignored_surplus += [_STALE, *(model._keys_to_ignore_on_load_unexpected or ())]
        base = model.base_model
        # Where the backbone is not a module of its own, as in T5, the heads are the linear layers at the top.
        tops = dict([*model.named_children(), *model.named_parameters(recurse=False), *model.named_buffers("", False)])
        if base is model:
            self._heads = {
                name
                for name, top in tops.items()
                if isinstance(top, nn.Module) and isinstance(unwrapped(top), nn.Linear)
            }
        else:
            self._heads = {name for name, top in tops.items() if top is not base}
        self._backbone_tops = {model.base_model_prefix, *children_of(base), *parameters_of(base), *buffers_of(base)}
        self._modules = bare.modules
        self._loaded_modules = {_owner(name) for name in loaded}
        saved_as = (files.companion("config.json") or {}).get("architectures")
        self._knows_task = isinstance(saved_as, list) and bool(saved_as)
        self._same_task = isinstance(saved_as, list) and type(model).__name__ in saved_as

    def ignores_missing(self, name: str, is_parameter: bool) -> bool:
        may_be_random = self._inference and is_parameter
        return _matches(self._ignored_missing, name) or (not may_be_random and _matches(self._optional, name))

    def ignores_surplus(self, name: str) -> bool:
        return _matches(self._ignored_surplus, name)

    def is_new_head(self, name: str) -> bool:
        if not self._has_heads or self._same_task or (_owner(name) and _owner(name) in self._loaded_modules):
            return False
        return name.partition(".")[0] in self._heads or _matches([_POOLER], name)

    def is_unused_head(self, name: str) -> bool:
        if not self._has_heads or (_owner(name) and _owner(name) in self._modules):
            return False
        top = name.partition(".")[0]
        if top in self._backbone_tops:
            return _matches([_POOLER], name)
        if self._inference and not self._knows_task:
            return top in _USUAL_HEADS
        # BERT's file says that it is a masked language model, yet has the next-sentence head beside that one.
        return not self._same_task or top in self._modules


def is_unbuilt(model: Any, name: str) -> bool:
    """Whether transformers skips this tensor of the files on purpose, though other programs may use it."""
    patterns = (model._keys_to_ignore_on_load_unexpected or ()) if is_transformers_model(model) else ()
    return _matches(patterns, name) and not _matches([_STALE, _COUNTER], name)


def published_quantization(config: dict[str, Any], file: str) -> dict[str, Any] | None:
    """The config's settings of a kind that `ScaledWeights` reads. Any other kind is refused.

    Its weights are codes, or floats that their layers round as they run: as plain weights, either is wrong.
    """
    for part in (config, config.get("text_config")):
        if isinstance(part, dict) and (settings := part.get("quantization_config")):
            settings = settings if isinstance(settings, dict) else {}
            is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
            method = settings.get("quant_method") or ("bitsandbytes" if is_bitsandbytes else "an unnamed method")
            if method in METHODS:
                return settings
            raise ModelError(
                f'{file} has a "quantization_config": the model was quantized by another library, with {method}, '
                "which shardwise cannot decode. Give the floating-point model that it was made from."
            )
    return None


def without_quantization(config: dict[str, Any], file: str) -> dict[str, Any]:
    """The config of the same model in floats, as its weights are read."""
    if published_quantization(config, file) is None:
        return config
    plain = copy.deepcopy(config)
    for part in (plain, plain.get("text_config")):
        if isinstance(part, dict):
            part.pop("quantization_config", None)
    return plain


def forget_quantization(model: Any) -> None:
    """Of a model that gets the values in floats. What it is saved as must not claim otherwise."""
    for module in filter(is_transformers_model, model.modules()):
        for config in (module.config, module.config.get_text_config()):
            vars(config).pop("quantization_config", None)


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


def _matches(patterns: Iterable[str], name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)
