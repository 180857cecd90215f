"""How many tokens a model can see at once."""

from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.errors import ConfigError
from shardwise.torch_internals import buffers_of, children_of

_STRETCHING = ("linear", "dynamic", "yarn")


def context_of(model: Any) -> int | None:
    """None if its config names no limit."""
    config: Any = getattr(model, "config", None)
    with suppress(AttributeError, ValueError):  # it is not transformers', or it has several, as MusicGen's does
        config = config.get_text_config()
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
    if not length and not any(isinstance(value, Tensor) and value.numel() for value in options.values()):
        raise ConfigError("The prompt has no tokens. Give at least one, such as the tokenizer's bos_token_id.")
    if context is None or length <= context:
        return
    if isinstance(mask, Tensor) and mask.shape == shape and len(mask):
        length = int(mask.count_nonzero(1).max())
    if length > context:
        raise ConfigError(f"A prompt of {length:,} tokens is beyond the model's context of {context:,}. Shorten it.")


def context_is_full(context: int) -> ConfigError:
    return ConfigError(
        f"A prompt and its new tokens have filled the model's context of {context:,}. Lower max_new_tokens, or "
        "shorten the prompt."
    )


def checking_positions(model: Any) -> AbstractContextManager[Any]:
    """Around the model's own loop, which would look up a position past the end of its table, if it has one."""
    context = context_of(model)
    owner = context and next((module for module in model.modules() if _has_table(module, context)), None)
    if not context or not isinstance(owner, nn.Module):
        return nullcontext()

    def check(_: nn.Module, __: Any, kwargs: dict[str, Any]) -> None:
        positions = kwargs.get("position_ids")
        if isinstance(positions, Tensor) and not torch.compiler.is_compiling() and (positions >= context).any():
            raise context_is_full(context)

    return owner.register_forward_pre_hook(check, with_kwargs=True)


def _has_table(module: nn.Module, context: int) -> bool:
    for name, table in (*children_of(module).items(), *buffers_of(module).items()):
        if name == "wpe" or "position" in name:
            if isinstance(table, nn.Embedding) and table.num_embeddings - getattr(table, "offset", 0) == context:
                return True
            if isinstance(table, Tensor) and table.dim() == 2 and len(table) == context:
                return True
    return False
