"""Gemma 3n and 4. Their layers differ in their heads and widths, and some borrow keys and values from earlier ones.

The splits are derived from the `tp_plan` and the layers themselves.
"""

from shardwise.policy.declaration import FileNames, Policy

MODEL_TYPES = ("gemma3n_text", "gemma4_text", "gemma4_unified_text")
POLICY = Policy(blocks="layers.*", file_names=FileNames(prefixes=["model"]), gguf={"gemma4_text": "gemma4"})
