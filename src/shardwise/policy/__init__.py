"""What shardwise knows about an architecture. Imports no transformers."""

from shardwise.policy.blocks import find_blocks
from shardwise.policy.declaration import Policy
from shardwise.policy.registry import policy_for, register_policy

__all__ = ["Policy", "find_blocks", "policy_for", "register_policy"]
