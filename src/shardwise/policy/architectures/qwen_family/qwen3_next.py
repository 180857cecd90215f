"""Qwen3-Next: a gated delta net in most layers, a gated attention in the others, and a shared expert."""

from dataclasses import replace
from typing import Any

from shardwise.policy.architectures.llama_family import llama
from shardwise.policy.architectures.qwen_family import qwen3_moe
from shardwise.policy.declaration import MLP, Attention, Mixer


def qkv_sizes(config: Any, layer: int) -> tuple[int, int, int]:
    keys = config.linear_num_key_heads * config.linear_key_head_dim
    return keys, keys, config.linear_num_value_heads * config.linear_value_head_dim


DELTA_NET = Mixer(
    inputs=("linear_attn.in_proj_qkvz", "linear_attn.in_proj_ba"),
    output="linear_attn.out_proj",
    heads="linear_num_key_heads",
    parameters=("linear_attn.conv1d.weight", "linear_attn.dt_bias", "linear_attn.A_log"),
    parts={"linear_attn.conv1d.weight": qkv_sizes},
    attributes=[f"linear_attn.{name}" for name in ("num_k_heads", "num_v_heads", "key_dim", "value_dim", "conv_dim")],
    head_norms="linear_attn.norm",
)
SHARED_EXPERT = llama.bare_mlp("mlp.shared_expert", "shared_expert_intermediate_size")


def _attention(config: Any, layer: int) -> Attention | None:
    is_full = config.layer_types[layer] == "full_attention"
    return replace(llama.BARE_ATTENTION, head_norms=llama.QK_NORMS, gated=True) if is_full else None


def _mixer(config: Any, layer: int) -> Mixer | None:
    return DELTA_NET if config.layer_types[layer] == "linear_attention" else None


def _mlp(config: Any, layer: int) -> MLP:
    return SHARED_EXPERT if qwen3_moe.has_experts(config, layer) else llama.bare_mlp()


MODEL_TYPES = ("qwen3_next",)
POLICY = replace(
    llama.POLICY, attention=_attention, mixer=_mixer, mlp=_mlp, norm=None, gguf={"qwen3_next": "qwen3next"}
)
