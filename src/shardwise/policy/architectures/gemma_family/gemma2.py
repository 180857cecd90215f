"""Gemma 2: Gemma with four norms in a block, capped scores, and a window in every other layer."""

from dataclasses import replace

from shardwise.policy.architectures.gemma_family import gemma
from shardwise.policy.architectures.llama_family import llama

ATTENTION = replace(llama.BARE_ATTENTION, causal=gemma.is_causal)
MODEL_TYPES = ("gemma2",)
POLICY = replace(llama.POLICY, attention=ATTENTION, mlp=llama.bare_mlp(), norm=None, gguf={"gemma2": "gemma2"})
