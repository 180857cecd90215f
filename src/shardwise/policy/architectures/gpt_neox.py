"""GPT-NeoX and Pythia."""

from shardwise.policy.declaration import Policy

MODEL_TYPES = ("gpt_neox",)
POLICY = Policy(blocks="layers.*")
