"""Mixtral: Mistral with experts. A block holds them all, so the ranks gather alike wherever they route."""

from dataclasses import replace

from shardwise.policy.architectures.llama_family import mistral

MODEL_TYPES = ("mixtral",)
POLICY = replace(mistral.POLICY, mlp=None, gguf={"mixtral": "llama"})
