"""What shardwise knows about an architecture. What `__all__` lists is public. Imports no transformers."""

from shardwise.policy.blocks import find_blocks as find_blocks
from shardwise.policy.declaration import Policy
from shardwise.policy.file_names import FileNames
from shardwise.policy.planning import make_plan as make_plan
from shardwise.policy.registry import policy_for, register_policy
from shardwise.policy.sublayers import MLP, Attention, Norm, Rotary

__all__ = ["MLP", "Attention", "FileNames", "Norm", "Policy", "Rotary", "policy_for", "register_policy"]
