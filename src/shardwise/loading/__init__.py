"""A model's tensors from whichever files hold them, for training and inference alike. Nothing here is collective."""

from shardwise.loading.finding import find_adapter, find_model
from shardwise.loading.model import activation_dtype, build_model
from shardwise.loading.opening import Weights, open_source, open_weights
