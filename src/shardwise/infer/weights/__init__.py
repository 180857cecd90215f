"""A model's weights for inference, from any kind of checkpoint. No function here is collective."""

from shardwise.infer.weights.model import activation_dtype, build_model
from shardwise.infer.weights.opening import Weights, open_weights

__all__ = ["Weights", "activation_dtype", "build_model", "open_weights"]
