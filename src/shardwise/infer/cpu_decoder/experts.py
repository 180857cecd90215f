"""Reads a block's stacked experts and their router. What their attributes suggest is tried on the modules."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise.comm import Group
from shardwise.infer.cpu_decoder.layers import read_weight
from shardwise.infer.decoding import Declined
from shardwise.kernels.decoder.specs import LinearSpec, MixtureSpec, RoutingSpec
from shardwise.layout import even_share
from shardwise.policy.stacks import is_stacked, routers_of
from shardwise.policy.tree import Tree
from shardwise.torch_internals import buffers_of, parameters_of

_TRIALS = 16  # tokens


class Mixture(NamedTuple):
    spec: MixtureSpec
    modules: tuple[nn.Module, ...]  # that it stands for


def read_mixture(tree: Tree, block: nn.Module, group: Group | None, gain: float) -> Mixture | None:
    """None for a block without stacked experts. `gain` multiplies what they add to the residual."""
    stacks: list[Any] = list(filter(is_stacked, block.modules()))
    if not stacks:
        return None
    experts, name = stacks[0], tree.name(stacks[0])
    routers = [each for each in routers_of(block) if parameters_of(each)]
    if len(stacks) > 1 or len(routers) != 1 or parameters_of(routers[0]).get("weight") is None:
        raise Declined(f"{name} has no plain router of its own")
    if not vars(experts).get("has_gate") or vars(experts).get("has_post_expert_norm"):
        raise Declined(f"{name} are no plain gated experts")
    held = parameters_of(routers[0])
    router = LinearSpec(read_weight(tree.name(routers[0]), held["weight"], False)[0], held.get("bias"))
    routing = _routing(tree.name(routers[0]), routers[0], router.outputs)
    up, down = (_stack(name, experts, attribute) for attribute in ("gate_up_proj", "down_proj"))
    limit, slope = _gating(name, experts, down.inputs)
    own = range(router.outputs)
    if group is not None:  # too few to split are whole on each rank, and the first computes them
        is_split = len(experts.down_proj) < len(own)
        own = range(*even_share(len(own), group.size, group.rank)) if is_split else own[: len(own) * (not group.rank)]
    routing = routing._replace(gain=routing.gain * gain)
    spec = MixtureSpec(router=router, routing=routing, own=own, up=up, down=down, limit=limit, slope=slope)
    return Mixture(spec, (experts, routers[0]))


def _stack(name: str, experts: Any, attribute: str) -> LinearSpec:
    held = parameters_of(experts)
    bias = held.get(f"{attribute}_bias")
    weight, _ = read_weight(f"{name}.{attribute}", held.get(attribute), experts.is_transposed)
    return LinearSpec(weight, None if bias is None else bias.flatten())


def _routing(name: str, router: Any, count: int) -> RoutingSpec:
    preferences = buffers_of(router).get("e_score_correction_bias")
    groups = getattr(router, "num_group", None) or 1
    routing = RoutingSpec(
        chosen=getattr(router, "top_k", 0),
        sigmoid=preferences is not None,
        preferences=preferences,
        groups=groups,
        chosen_groups=getattr(router, "topk_group", None) or groups,
        normalizes=bool(getattr(router, "norm_topk_prob", True)),
        gain=float(getattr(router, "routed_scaling_factor", 1.0)),
    )
    weight, bias = router.weight.detach(), parameters_of(router).get("bias")
    tokens = _noise(weight.shape[1], weight.dtype) / weight.float().norm(dim=1).mean().clamp(min=1e-30).item()
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            logits, weights, chosen = router(tokens)
            theirs = torch.zeros(_TRIALS, count, device="cpu").scatter_(1, chosen, weights.float())
            own = nn.functional.linear(tokens.float(), weight.float(), None if bias is None else bias.float())
            errors = (route(logits.float(), routing) - theirs).abs().amax(1) / theirs.abs().amax(1)
            # Ties may be broken either way, and 16 bits have many.
            limit = 8 * torch.finfo(weight.dtype).eps + 1e-5
            is_right = errors.quantile(0.75) <= limit and (logits - own).norm() <= 0.02 * own.norm()
    except (RuntimeError, TypeError, ValueError, IndexError):
        is_right = False
    if not is_right:
        raise Declined(f"{name} chooses or weighs its experts in a way of its own")
    return routing


def route(logits: Tensor, routing: RoutingSpec) -> Tensor:
    """The weight of each expert for each token, as the native decoder has them."""
    scores = logits.sigmoid() if routing.sigmoid else logits.softmax(1)
    ranks = logits if routing.preferences is None else scores + routing.preferences
    if routing.chosen_groups < routing.groups:
        grouped = ranks.unflatten(1, (routing.groups, -1))
        weak = grouped.topk(2).values.sum(2).topk(routing.groups - routing.chosen_groups, largest=False).indices
        ranks = grouped.scatter(1, weak[..., None].expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(1)
    chosen = ranks.topk(routing.chosen).indices
    weights = torch.zeros_like(scores).scatter_(1, chosen, scores.gather(1, chosen))
    return routing.gain * (weights / (weights.sum(1, keepdim=True) + 1e-20) if routing.normalizes else weights)


def _gating(name: str, experts: Any, width: int) -> tuple[float, float]:
    """The limit and the slope. The values tried are large, so that any clamp shows."""
    values = 30 * _noise(2 * width, torch.float32)
    limit = slope = 0.0
    if hasattr(experts, "act_fn"):
        expected = experts.act_fn(values[:, :width]) * values[:, width:]
    else:
        limit, slope = float(getattr(experts, "limit", None) or torch.inf), float(getattr(experts, "alpha", 1))
        gates, factors = values[:, ::2].clamp(max=limit), values[:, 1::2].clamp(-limit, limit)
        expected = (factors + 1) * gates * (slope * gates).sigmoid()
    if not torch.allclose(experts._apply_gate(values), expected, atol=1e-5):
        raise Declined(f"{name} have an activation of their own")
    return limit, slope


def _noise(width: int, dtype: torch.dtype) -> Tensor:
    return torch.randn(_TRIALS, width, generator=torch.Generator().manual_seed(0), device="cpu").to(dtype)
