"""Llama and SmolLM2."""

from dataclasses import replace
from typing import Any

from shardwise.policy.declaration import MLP, Attention, Fact, FileNames, Norm, Policy, Rotary

ROTARY = Rotary(base="rope_parameters.rope_theta", variant="rope_parameters.rope_type")


def _head_size(config: Any, layer: int) -> int | None:
    return getattr(config, "head_dim", None)


ATTENTION = Attention(
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    output="self_attn.o_proj",
    heads="num_attention_heads",
    kv_heads="num_key_value_heads",
    head_size=_head_size,
    attributes={"self_attn.num_key_value_groups": "heads_per_kv"},
    norm="input_layernorm",
    scaling="usual",
    positions=ROTARY,
    causal=True,
)
GATED_MLP = MLP(
    gate="mlp.gate_proj",
    up="mlp.up_proj",
    down="mlp.down_proj",
    width="intermediate_size",
    norm="post_attention_layernorm",
    activation="hidden_act",
)
# For relatives whose blocks compute something that the facts have no words for. These say only how to split.
BARE_ATTENTION = replace(ATTENTION, norm=None, scaling=None, positions=None)


def bare_mlp(name: str = "mlp", width: Fact[int] = "intermediate_size") -> MLP:
    return MLP(gate=f"{name}.gate_proj", up=f"{name}.up_proj", down=f"{name}.down_proj", width=width)


QK_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
MODEL_TYPES = ("llama",)
POLICY = Policy(
    blocks="layers.*",
    attention=ATTENTION,
    mlp=GATED_MLP,
    norm=Norm(kind="rms", eps="rms_norm_eps"),
    embedding="embed_tokens",
    file_names=FileNames(prefixes=["model"]),
    gguf={"llama": "llama"},
)
