"""What shardwise knows about an architecture. What `__all__` lists is public. Imports no transformers."""

from shardwise.policy.blocks import find_blocks as find_blocks
from shardwise.policy.declaration import MLP, Attention, FileNames, Mixer, Norm, Policy, Rotary
from shardwise.policy.registry import policy_for, register_policy
from shardwise.policy.splitting.planning import make_plan as make_plan

__all__ = ["MLP", "Attention", "FileNames", "Mixer", "Norm", "Policy", "Rotary", "policy_for", "register_policy"]
