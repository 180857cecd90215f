"""Llama 4. Its attention sees only a token's own chunk, so it is not plainly causal."""

from dataclasses import replace
from typing import Any

from shardwise.policy.architectures.llama_family import llama
from shardwise.policy.declaration import MLP


def _mlp(config: Any, layer: int) -> MLP:
    if layer in config.moe_layers:
        return llama.bare_mlp("feed_forward.shared_expert")
    return llama.bare_mlp("feed_forward", "intermediate_size_mlp")


MODEL_TYPES = ("llama4_text",)
POLICY = replace(
    llama.POLICY, attention=replace(llama.BARE_ATTENTION, causal=None), mlp=_mlp, gguf={"llama4_text": "llama4"}
)
