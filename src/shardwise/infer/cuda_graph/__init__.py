"""The decode step of a model's own forward, captured in a CUDA graph. docs/gpu.md says when."""

from shardwise.infer.cuda_graph.decoder import GraphedDecoder
