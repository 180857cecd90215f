"""How many tokens a model can see at once."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from shardwise.errors import ConfigError

_STRETCHING = ("linear", "dynamic", "yarn")


def context_of(model: Any) -> int | None:
    """None if its config names no limit."""
    config: Any = getattr(model, "config", None)
    config = config.get_text_config() if hasattr(config, "get_text_config") else config
    limit = getattr(config, "max_position_embeddings", None)
    if not isinstance(limit, int) or limit < 1:
        return None
    rope = getattr(config, "rope_parameters", None)
    if isinstance(rope, dict) and rope.get("rope_type") in _STRETCHING and rope.get("factor"):
        return max(limit, int((rope.get("original_max_position_embeddings") or limit) * rope["factor"]))
    return limit


def check_prompt(model: Any, inputs: Any, options: dict[str, Any]) -> None:
    """`inputs` and `options` are the arguments of a call of `generate`."""
    tokens = options.get("input_ids") if inputs is None else inputs
    embedded, mask = options.get("inputs_embeds"), options.get("attention_mask")
    if isinstance(embedded, Tensor) and embedded.dim() == 3:
        shape = embedded.shape[:2]
    elif isinstance(tokens, Tensor) and tokens.dim() == 2 and not tokens.is_floating_point():
        shape = tokens.shape
    else:
        return
    length, context = shape[1], context_of(model)
    if context is None or length <= context:
        return
    if isinstance(mask, Tensor) and mask.shape == shape and len(mask):
        length = int(mask.count_nonzero(1).max())
    if length > context:
        raise ConfigError(f"A prompt of {length:,} tokens is beyond the model's context of {context:,}. Shorten it.")
