"""The inference engine."""

from shardwise.infer.engine import InferenceEngine
from shardwise.infer.setup import init_inference
