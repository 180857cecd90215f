"""Granite with experts in every layer."""

from dataclasses import replace

from shardwise.policy.architectures.llama_family import granite

MODEL_TYPES = ("granitemoe",)
POLICY = replace(granite.POLICY, mlp=None, gguf={"granitemoe": "granitemoe"})
