"""Gemma 2. A policy has no words for its four norms and capped scores, so it is split by its `tp_plan`."""

from shardwise.policy.declaration import Policy

MODEL_TYPES = ("gemma2",)
POLICY = Policy(blocks="layers.*")
