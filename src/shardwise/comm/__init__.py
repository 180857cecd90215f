"""The mesh of ranks and its collectives."""

from shardwise.comm.mesh import Mesh, get_mesh
from shardwise.comm.world import init_distributed

__all__ = ["Mesh", "get_mesh", "init_distributed"]
