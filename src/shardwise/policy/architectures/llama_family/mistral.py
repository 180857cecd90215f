"""Mistral: Llama with a window."""

from dataclasses import replace

from shardwise.policy.architectures.llama_family import llama

MODEL_TYPES = ("mistral",)
POLICY = replace(llama.POLICY, attention=replace(llama.ATTENTION, window="sliding_window"), gguf={"mistral": "llama"})
