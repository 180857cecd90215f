"""Granite: Llama with multipliers, of which the facts have a word only for the attention's."""

from dataclasses import replace

from shardwise.policy.architectures.llama_family import llama

ATTENTION = replace(llama.ATTENTION, scaling="attention_multiplier")
MODEL_TYPES = ("granite",)
POLICY = replace(llama.POLICY, attention=ATTENTION, gguf={"granite": "granite"})
