"""Qwen3: Qwen2 with a norm on each query and key head."""

from dataclasses import replace

from shardwise.policy.architectures.llama_family import llama
from shardwise.policy.architectures.qwen_family import qwen2

ATTENTION = replace(qwen2.ATTENTION, head_norms=llama.QK_NORMS)
MODEL_TYPES = ("qwen3",)
POLICY = replace(qwen2.POLICY, attention=ATTENTION, gguf={"qwen3": "qwen3"})
