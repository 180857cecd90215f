"""Whether a training engine holds a model's weights, asked without importing the engine."""

import sys

from torch import nn


def is_in_training_engine(model: nn.Module) -> bool:
    training = sys.modules.get("shardwise.train.zero.state")  # without it there is no training engine
    owners = [] if training is None else [training.owner_of(param) for param in model.parameters()]
    return any(owner is not None and (not owner.released or bool(owner.weights)) for owner in owners)
