"""Qwen2: Llama with a window in some layers."""

from dataclasses import replace
from typing import Any

from shardwise.policy.architectures.llama_family import llama


def _window(config: Any, layer: int) -> int | None:
    return config.sliding_window if config.layer_types[layer] == "sliding_attention" else None


ATTENTION = replace(llama.ATTENTION, window=_window)
MODEL_TYPES = ("qwen2",)
POLICY = replace(llama.POLICY, attention=ATTENTION, gguf={"qwen2": "qwen2"})
