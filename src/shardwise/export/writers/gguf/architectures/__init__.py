"""What each of llama.cpp's architectures needs to be told. A policy says which one computes its models."""

from typing import Any

from shardwise.export.writers.gguf.architectures import deepseek, gemma, gpt, granite, llama, qwen
from shardwise.export.writers.gguf.architectures.base import Architecture
from shardwise.export.writers.gguf.refusal import require
from shardwise.materialize.conversion import is_transformers_model
from shardwise.policy import policy_for

_FILES = deepseek, gemma, gpt, granite, llama, qwen
_KNOWN = {name: kind for file in _FILES for name, kind in file.ARCHITECTURES.items()}


def architecture_of(model: Any) -> Architecture:
    kind = type(model).__name__
    require(is_transformers_model(model), f"a {kind} is no model of transformers")
    is_causal = model.can_generate() and not model.config.is_encoder_decoder
    require(is_causal and model.get_output_embeddings() is not None, f"a {kind} is no causal language model")
    model_type = model.config.get_text_config().model_type
    name = dict(policy.gguf).get(model_type) if (policy := policy_for(model_type)) else None
    require(name, f"no policy names an architecture of llama.cpp for the model type {model_type}")
    require(name in _KNOWN, f"its policy names the architecture {name}, which is not one of {', '.join(_KNOWN)}")
    return _KNOWN[str(name)](str(name), model)
