"""T5. Its encoder and its decoder each carry the config, so the pattern starts at either."""

from shardwise.policy.declaration import Policy

MODEL_TYPES = ("t5", "mt5")
POLICY = Policy(blocks="block.*")
