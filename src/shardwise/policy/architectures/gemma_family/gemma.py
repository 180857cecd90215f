"""Gemma: Llama whose norms multiply by one plus their weight."""

from dataclasses import replace
from typing import Any

from shardwise.policy.architectures.llama_family import llama
from shardwise.policy.declaration import Norm


def is_causal(config: Any, layer: int) -> bool:
    return not getattr(config, "use_bidirectional_attention", False)


MODEL_TYPES = ("gemma",)
POLICY = replace(
    llama.POLICY,
    attention=replace(llama.ATTENTION, causal=is_causal),
    norm=Norm(kind="rms", eps="rms_norm_eps", offset=1.0),
    gguf={"gemma": "gemma"},
)
