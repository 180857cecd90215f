"""GPT-2."""

from shardwise.policy.declaration import Policy

MODEL_TYPES = ("gpt2",)
POLICY = Policy(blocks="h.*")
