"""The native decoder. Its twin is the forward of the model that it was read from."""

from shardwise.kernels.decoder.network import ACTIVATIONS, Block, Heads, Linear, Network, Norm, Rotary, Update
from shardwise.kernels.decoder.program import CHUNK, PAGE, Program, Run, Workspace, is_available
from shardwise.kernels.decoder.shapes import misfit

__all__ = [
    "ACTIVATIONS",
    "CHUNK",
    "PAGE",
    "Block",
    "Heads",
    "Linear",
    "Network",
    "Norm",
    "Program",
    "Rotary",
    "Run",
    "Update",
    "Workspace",
    "is_available",
    "misfit",
]
