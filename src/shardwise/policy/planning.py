"""Makes the plan by which a model is split."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from shardwise.errors import ConfigError, ModelError
from shardwise.policy.backbones import find_backbones
from shardwise.policy.declaration import Policy
from shardwise.policy.plan import Plan
from shardwise.policy.regions import declared_regions
from shardwise.policy.tree import Tree
from shardwise.policy.vocabulary import declared_layers, vocabularies


def make_plan(
    model: nn.Module, ranks: int, policy: Policy | None = None, injection_policy: Mapping[type, Any] | None = None
) -> Plan:
    """How `model` is split over `ranks` tensor ranks. It changes nothing, and reads no weight's values."""
    tree, backbones = Tree(model), find_backbones(model, policy)
    if not backbones and ranks > 1:
        raise ModelError(f"Cannot split {type(model).__name__}: it has no policy.")
    if injection_policy:
        raise ConfigError("injection_policy is not supported yet.")
    regions = tuple(region for backbone in backbones for region in declared_regions(tree, backbone, ranks))
    layers = [layer for backbone in backbones for layer in declared_layers(tree, backbone)]
    return Plan(ranks, regions, vocabularies(tree, layers))
