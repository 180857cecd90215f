"""DeepSeek-V3 and GLM-4.7-Flash: latent attention, and a shared expert beside the routed ones."""

from dataclasses import replace
from typing import Any

from shardwise.policy.architectures.llama_family import llama
from shardwise.policy.declaration import MLP, Mixer


def _latent_attention(config: Any, layer: int) -> Mixer:
    return Mixer(
        inputs=("self_attn.q_proj" if config.q_lora_rank is None else "self_attn.q_b_proj", "self_attn.kv_b_proj"),
        output="self_attn.o_proj",
        heads="num_attention_heads",
        shared={"self_attn.kv_a_proj_with_mqa": "qk_rope_head_dim"},  # the rotary part of the one key
    )


def dense_or_shared(config: Any, layer: int) -> MLP | None:
    kinds = getattr(config, "mlp_layer_types", None)
    if kinds[layer] == "dense" if kinds else layer < config.first_k_dense_replace:
        return llama.GATED_MLP
    width = config.moe_intermediate_size * config.n_shared_experts
    return llama.bare_mlp("mlp.shared_experts", width) if width else None


MODEL_TYPES = ("deepseek_v3", "glm4_moe_lite")
POLICY = replace(
    llama.POLICY, attention=None, mixer=_latent_attention, mlp=dense_or_shared, gguf={"deepseek_v3": "deepseek2"}
)
