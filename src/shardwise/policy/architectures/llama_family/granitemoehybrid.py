"""Granite 4: a shared expert in every layer. Its Mamba layers, whose heads share their state's inputs, stay whole."""

from dataclasses import replace
from typing import Any

from shardwise.policy.architectures.llama_family import llama
from shardwise.policy.declaration import MLP, Attention


def _attention(config: Any, layer: int) -> Attention | None:
    return None if config.layers_block_type[layer] == "linear_attention" else llama.BARE_ATTENTION


_FUSED = "shared_mlp.input_linear"
MODEL_TYPES = ("granitemoehybrid",)
POLICY = replace(
    llama.POLICY,
    attention=_attention,
    mlp=MLP(gate=_FUSED, up=_FUSED, down="shared_mlp.output_linear", width="shared_intermediate_size"),
    gguf={"granitemoehybrid": "granitehybrid"},
)
