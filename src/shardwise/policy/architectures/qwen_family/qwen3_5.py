"""Qwen3.5, dense or with experts: Qwen3-Next whose delta net has four input layers."""

from dataclasses import replace
from typing import Any

from shardwise.policy.architectures.llama_family import llama
from shardwise.policy.architectures.qwen_family import qwen3_next
from shardwise.policy.declaration import MLP, Mixer

_DELTA_NET = replace(
    qwen3_next.DELTA_NET,
    inputs=[f"linear_attn.in_proj_{name}" for name in ("qkv", "z", "b", "a")],
    parts=dict.fromkeys(("linear_attn.in_proj_qkv", "linear_attn.conv1d.weight"), qwen3_next.qkv_sizes),
)


def _mixer(config: Any, layer: int) -> Mixer | None:
    return _DELTA_NET if config.layer_types[layer] == "linear_attention" else None


def _mlp(config: Any, layer: int) -> MLP:
    return qwen3_next.SHARED_EXPERT if config.model_type == "qwen3_5_moe_text" else llama.bare_mlp()


MODEL_TYPES = ("qwen3_5_text", "qwen3_5_moe_text")
POLICY = replace(
    qwen3_next.POLICY, mixer=_mixer, mlp=_mlp, gguf={"qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35moe"}
)
