"""`generate`: through a fused decoder where that gives the same answers, and otherwise through the model."""

from shardwise.infer.generate.context import context_of
from shardwise.infer.generate.loop import PrefixCache
from shardwise.infer.generate.paths import Generation, GenerationPath
