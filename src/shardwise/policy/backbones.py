"""Finds the parts of a model that a full policy covers, inside any task head or wrapper."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from shardwise.policy.blocks import find_blocks, registered_blocks, search
from shardwise.policy.declaration import Policy
from shardwise.policy.registry import policy_for
from shardwise.policy.tree import Tree, unwrapped


class Backbone(NamedTuple):
    root: nn.Module  # where the policy's patterns start
    blocks: list[nn.Module]
    policy: Policy


def find_backbones(model: nn.Module, policy: Policy | None = None) -> list[Backbone]:
    """By `policy` if it says more than where the blocks are, and otherwise by the registered ones."""
    if policy is not None:
        find_blocks(model, policy)  # words the errors
    if policy is None or not policy.splits:
        return list({backbone.root: backbone for backbone in _registered(model)}.values())
    roots: dict[nn.Module, list[nn.Module]] = {}
    for pattern in policy.patterns:
        for root, blocks in search(model, pattern):
            roots.setdefault(root, []).extend(blocks)
    return [Backbone(root, list(dict.fromkeys(blocks)), policy) for root, blocks in roots.items()]


def describe(model: nn.Module, policy: Policy | None = None) -> dict[str, Policy]:
    """Each covered block's name, and its policy with every fact resolved."""
    tree = Tree(model)
    return {
        tree.name(unwrapped(block)): backbone.policy.resolve(tree.config(block), layer)
        for backbone in find_backbones(model, policy)
        for layer, block in enumerate(backbone.blocks)
    }


def _registered(module: nn.Module) -> Iterator[Backbone]:
    policy = policy_for(module)
    if policy is not None and policy.splits and (blocks := registered_blocks(module)):
        yield Backbone(module, blocks, policy)
        return
    for child in module.children():
        yield from _registered(child)
