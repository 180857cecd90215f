"""The mesh of ranks and its collectives."""

from shardwise.comm.mesh import Mesh, get_mesh
from shardwise.comm.tensor_group import TensorGroup
from shardwise.comm.world import init_distributed

__all__ = ["Mesh", "TensorGroup", "get_mesh", "init_distributed"]
