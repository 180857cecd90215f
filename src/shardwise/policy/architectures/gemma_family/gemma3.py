"""Gemma 3: Gemma 2 with a norm on each query and key head."""

from dataclasses import replace

from shardwise.policy.architectures.gemma_family import gemma2
from shardwise.policy.architectures.llama_family import llama

MODEL_TYPES = ("gemma3_text",)
POLICY = replace(
    gemma2.POLICY, attention=replace(gemma2.ATTENTION, head_norms=llama.QK_NORMS), gguf={"gemma3_text": "gemma3"}
)
