"""SmolLM3: Qwen2 with no positions in some layers."""

from dataclasses import replace
from typing import Any

from shardwise.policy.architectures.llama_family import llama
from shardwise.policy.architectures.qwen_family import qwen2
from shardwise.policy.declaration import Rotary


def _positions(config: Any, layer: int) -> Rotary | str:
    return llama.ROTARY if config.no_rope_layers[layer] else "none"  # despite its name, 1 means rotary


MODEL_TYPES = ("smollm3",)
POLICY = replace(qwen2.POLICY, attention=replace(qwen2.ATTENTION, positions=_positions), gguf={"smollm3": "smollm3"})
