"""Qwen3-MoE: Qwen3 with experts in most layers, and one window for all."""

from dataclasses import replace
from typing import Any

from shardwise.policy.architectures.llama_family import llama
from shardwise.policy.architectures.qwen_family import qwen3
from shardwise.policy.declaration import MLP


def has_experts(config: Any, layer: int) -> bool:
    is_its_turn = (layer + 1) % config.decoder_sparse_step == 0
    return is_its_turn and config.num_experts > 0 and layer not in config.mlp_only_layers


def dense_mlp(config: Any, layer: int) -> MLP | None:
    return None if has_experts(config, layer) else llama.GATED_MLP


MODEL_TYPES = ("qwen3_moe",)
POLICY = replace(
    llama.POLICY,
    attention=replace(qwen3.ATTENTION, window="sliding_window"),
    mlp=dense_mlp,
    gguf={"qwen3_moe": "qwen3moe"},
)
