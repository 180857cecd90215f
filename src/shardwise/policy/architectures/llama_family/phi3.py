"""Phi-3: Llama with fused layers, a window and partly rotary heads."""

from dataclasses import replace

from shardwise.policy.architectures.gpt_family import gpt_neox
from shardwise.policy.architectures.llama_family import llama

MODEL_TYPES = ("phi3",)
POLICY = replace(
    llama.POLICY,
    attention=replace(
        llama.ATTENTION,
        qkv="self_attn.qkv_proj",
        layout="concatenated",
        attributes={
            "self_attn.config.num_attention_heads": "heads",
            "self_attn.num_key_value_heads": "kv_heads",
            "self_attn.num_key_value_groups": "heads_per_kv",
        },
        positions=gpt_neox.PARTLY_ROTARY,
        window="sliding_window",
    ),
    mlp=replace(llama.GATED_MLP, gate="mlp.gate_up_proj", up="mlp.gate_up_proj"),
)
