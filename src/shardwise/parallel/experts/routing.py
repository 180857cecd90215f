"""The keys of `expert_parallel` that describe the routing. The model's own router chooses, so they must agree."""

from typing import Any

from shardwise.config.schema import ExpertSettings
from shardwise.errors import ConfigError

# Where transformers' configs have each.
_NAMES = {
    "top_k": "num_experts_per_tok",
    "route_norm": "norm_topk_prob",
    "routed_scaling_factor": "routed_scaling_factor",
    "num_expert_groups": "n_group",
    "num_limited_groups": "topk_group",
    "score_func": "scoring_func",
}
_UNGROUPED = {"num_expert_groups": 1, "num_limited_groups": 1}
_PLAIN = {"score_func": "softmax", "routed_scaling_factor": 1, **_UNGROUPED}
# What the routers of AutoEP's families do whatever their config says.
BUILT_IN: dict[str, dict[str, Any]] = {
    "mixtral": {**_PLAIN, "route_norm": True},
    "qwen2_moe": _PLAIN,
    "qwen3_moe": _PLAIN,
    "qwen3_5_moe_text": {**_PLAIN, "route_norm": True},
    "deepseek_v2": {"score_func": "softmax", "route_norm": False},
    "deepseek_v3": {"score_func": "sigmoid"},
    "minimax_m3_vl_text": {"score_func": "sigmoid", "route_norm": True, **_UNGROUPED},
}


def check_routing(model: Any, settings: ExpertSettings) -> list[str]:
    """Returns the given keys of which nothing tells whether they agree."""
    given = {key: value for key in _NAMES if (value := getattr(settings, key)) is not None}
    if not given:
        return []
    config = model.config.get_text_config() if hasattr(getattr(model, "config", None), "get_text_config") else None
    built_in = BUILT_IN.get(getattr(config, "model_type", ""), {})
    own = {key: built_in.get(key, getattr(config, _NAMES[key], None)) for key in given}
    for key, value in given.items():
        if own[key] not in (None, value):
            home, remedy = ("router", "") if key in built_in else ("config", ", or change the model's config")
            raise ConfigError(
                f"'expert_parallel.{key}' is {value!r}, but the model's {home} has {own[key]!r}, and the model itself "
                f"chooses the experts. Remove the key{remedy}."
            )
    return [key for key in given if own[key] is None]
