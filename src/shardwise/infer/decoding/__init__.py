"""`generate`: through a fused decoder where that gives the same answers, and otherwise through the model."""

from shardwise.infer.decoding.context import context_of
from shardwise.infer.decoding.paths import Generation, GenerationPath
from shardwise.infer.decoding.prefix import PrefixCache

__all__ = ["Generation", "GenerationPath", "PrefixCache", "context_of"]
