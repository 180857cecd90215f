"""Makes the plan by which a model is split."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from shardwise.errors import ConfigError, ModelError
from shardwise.policy.blocks import find_backbones
from shardwise.policy.declaration import Policy
from shardwise.policy.plan import Plan, Region
from shardwise.policy.registry import policy_for
from shardwise.policy.splitting.injection import injected_regions
from shardwise.policy.splitting.regions import declared_regions
from shardwise.policy.splitting.tp_plan import planned_by_transformers
from shardwise.policy.splitting.vocabulary import declared_layers, vocabularies
from shardwise.policy.tree import Tree, is_peft


def make_plan(
    model: nn.Module,
    ranks: int,
    policy: Policy | None = None,
    injection_policy: Mapping[Any, Any] | None = None,
    has_experts: bool = False,
) -> Plan:
    """How `model` is split over `ranks` tensor ranks. It changes nothing, and reads no weight's values.

    Each part of the model goes by the first of these that covers it: `policy` or else a registered one,
    `injection_policy` or else transformers' `tp_plan`. The rest stays whole, and that may be all of it if
    the caller `has_experts` to split.
    """
    if isinstance(ranks, bool) or not isinstance(ranks, int) or ranks < 1:
        raise ConfigError(f"The tensor-parallel size must be a positive whole number, not {ranks!r}.")
    tree = Tree(model)
    if ranks == 1 and policy is None and not injection_policy:
        try:
            return _plan(tree, 1, None, None)
        except (ConfigError, ModelError):  # nobody asked for this policy, and one rank does not need it
            return Plan(1)
    plan = _plan(tree, ranks, policy, injection_policy)
    if ranks > 1:
        _refuse_learned_caches(tree)
        if not (has_experts or plan.regions or plan.vocabularies or plan.gathering or plan.scattering):
            raise ModelError(_what_is_missing(tree))
    return plan


def _plan(tree: Tree, ranks: int, policy: Policy | None, injection_policy: Mapping[Any, Any] | None) -> Plan:
    backbones = find_backbones(tree.model, policy)
    # Blocks may share an attention or an MLP.
    regions = tuple(dict.fromkeys(region for each in backbones for region in declared_regions(tree, each, ranks)))
    _refuse_repeats(regions)
    by_token = [layer for backbone in backbones for layer in declared_layers(tree, backbone)]
    rest = Plan(ranks)
    if injection_policy:
        rest = Plan(ranks, tuple(injected_regions(tree, injection_policy, regions, ranks)))
    elif not (policy is not None and policy.splits):
        covered = {module for backbone in backbones for module in backbone.root.modules()}
        if ranks == 1:  # where a plan only fuses layers, it is read only for the architectures that we test
            covered |= set(tree.modules.values()) - _left_to_tp_plan(tree)
        rest, more_by_token = planned_by_transformers(tree, covered, ranks)
        if rest != Plan(ranks):  # nearly every model's tp_plan names its output layer, and that alone is no split
            by_token += more_by_token
    return replace(rest, regions=regions + rest.regions, vocabularies=vocabularies(tree, by_token))


def _left_to_tp_plan(tree: Tree) -> set[nn.Module]:
    """The modules of the models whose registered policy names their blocks alone."""
    roots = (module for module in tree.modules.values() if (own := policy_for(module)) and not own.splits)
    return {module for root in roots for module in root.modules()}


def _refuse_repeats(regions: tuple[Region, ...]) -> None:
    for name, count in Counter(layer.name for region in regions for layer in (*region.columns, region.row)).items():
        if count > 1:
            raise ConfigError(
                f"The policy names '{name}' twice. A fused qkv is named once, with its layout. Blocks may share "
                "a weight, or a whole attention or MLP, but not one of its layers."
            )


def _refuse_learned_caches(tree: Tree) -> None:
    for module in tree.modules.values():
        if type(module).__name__ in ("PrefixEncoder", "CartridgeEncoder") and is_peft(module):
            raise ModelError(
                f"Cannot split a model with prefix tuning: {tree.label(module)} makes keys and values for all heads. "
                "Use LoRA, or ZeRO alone."
            )


def _what_is_missing(tree: Tree) -> str:
    types = (getattr(getattr(module, "config", None), "model_type", None) for module in tree.modules.values())
    model_type = next(filter(None, types), None)
    subject = f"{tree.label(tree.model)}{f' (model_type {model_type!r})' if model_type else ''}"
    return (
        f"Cannot split {subject} over tensor ranks: no policy says where its attentions and MLPs are and how their "
        "weights are laid out, and it has no transformers tp_plan for them. Pass policy=shardwise.Policy(blocks=..., "
        "attention=..., mlp=...), or register one with shardwise.register_policy, and test it with "
        "shardwise.check_policy. ZeRO alone needs no policy."
    )
