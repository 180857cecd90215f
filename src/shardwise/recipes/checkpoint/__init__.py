"""`shardwise checkpoint`: in one process, with no model code and with a few tensors in memory.

Each function returns what its command prints with `--json`.
"""

from shardwise.recipes.checkpoint.converting import convert
from shardwise.recipes.checkpoint.exporting import export
from shardwise.recipes.checkpoint.inspecting import inspect, verify
