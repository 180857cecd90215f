"""The mesh of ranks and its collectives."""

from importlib import import_module
from typing import Any

from shardwise.comm.group import Group
from shardwise.comm.mesh import Mesh, get_mesh
from shardwise.comm.world import init_distributed


def __getattr__(name: str) -> Any:
    """After `import shardwise as deepspeed`, this package is also `deepspeed.comm`."""
    return import_module("shardwise.compat.names").look_up("shardwise", "comm", name)
