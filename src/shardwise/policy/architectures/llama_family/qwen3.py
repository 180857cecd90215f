"""Qwen3: Qwen2 with a norm on each query and key head."""

from dataclasses import replace

from shardwise.policy.architectures.llama_family import qwen2

MODEL_TYPES = ("qwen3",)
POLICY = replace(
    qwen2.POLICY,
    attention=replace(qwen2.ATTENTION, head_norms=("self_attn.q_norm", "self_attn.k_norm")),
    gguf={"qwen3": "qwen3"},
)
