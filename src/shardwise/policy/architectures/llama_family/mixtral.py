"""Mixtral. A block holds all its experts, so every rank gathers the same units whichever it routes to."""

from shardwise.policy.declaration import Policy

MODEL_TYPES = ("mixtral",)
POLICY = Policy(blocks="layers.*")
