"""Llama, and the decoders that are laid out like it."""

from shardwise.policy.declaration import Policy

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "phi3", "smollm3")
POLICY = Policy(blocks="layers.*")
