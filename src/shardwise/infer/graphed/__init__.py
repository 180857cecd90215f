"""The decode step of a model's own forward, captured in a CUDA graph. docs/gpu.md says when."""

from shardwise.infer.graphed.current import CurrentGraphs
from shardwise.infer.graphed.decoder import GraphedDecoder

__all__ = ["CurrentGraphs", "GraphedDecoder"]
