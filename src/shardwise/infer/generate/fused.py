"""Stands in for transformers' decoding loop, once that has checked a call and filled in its defaults.

A call with anything that is not listed here goes to the model. Imports transformers.
"""

import inspect
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from transformers import EosTokenCriteria, GenerationConfig, GenerationMixin, MaxLengthCriteria

from shardwise.errors import UsageError
from shardwise.infer.decoding import Decoder
from shardwise.infer.generate.context import checking_positions, context_of
from shardwise.infer.generate.loop import PrefixCache, Rules, decode
from shardwise.infer.group import ServingGroup

_FOLLOWED = {
    *("inputs", "input_ids", "attention_mask", "generation_config", "streamer", "stopping_criteria", "max_time"),
    *("max_length", "max_new_tokens", "min_length", "min_new_tokens", "num_return_sequences"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"),
    *("bos_token_id", "eos_token_id", "pad_token_id"),
}
_WITHOUT_EFFECT = {
    *("transformers_version", "_from_model_config", "tokenizer", "use_cache", "disable_compile"),
    *("decoder_start_token_id", "length_penalty", "early_stopping"),  # of encoder-decoders, and of beams
}
_SETTINGS = tuple(vars(GenerationConfig()))
_DEFAULTS = GenerationConfig._get_default_generation_params()
_NEUTRAL = {"cache_implementation": ("dynamic", "hybrid"), **{key: (value,) for key, value in _DEFAULTS.items()}}
_POSITIONAL = tuple(inspect.signature(GenerationMixin.generate).parameters)[1:-1]
_OF_THE_LOOP = (
    *("_sample", "_prefill", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation"),
    *("_get_logits_processor", "_prepare_position_ids_for_generation"),
)


def by_name(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """The arguments of a call, all as keywords. None if transformers' `generate` would not take them."""
    named = dict(zip(_POSITIONAL, args, strict=False))
    return named | kwargs if len(named) == len(args) and not named.keys() & kwargs.keys() else None


def uncovered_model(model: Any) -> str | None:
    """Why the model's `generate` is not the one that the fused loop stands in for."""
    if type(model).__module__.startswith("peft.") and hasattr(model, "get_base_model"):
        model = model.get_base_model()
    generate = getattr(model, "generate", None)
    if getattr(generate, "kept_in_step", getattr(generate, "__func__", None)) is not GenerationMixin.generate:
        return "the model has a generate of its own"
    for name in _OF_THE_LOOP:
        if not str(getattr(getattr(model, name), "__module__", "")).startswith(("transformers.", "peft.")):
            return f"the model has a {name} of its own"
    return None


def uncovered_option(model: Any, options: dict[str, Any]) -> str | None:
    """Looks at each setting where transformers would take it from: the call, its config, or the model's config."""
    given = options.get("generation_config")
    if given is not None and not isinstance(given, GenerationConfig):
        return "generation_config is no GenerationConfig"
    for criterion in options.get("stopping_criteria") or ():
        if isinstance(criterion, MaxLengthCriteria) or hasattr(criterion, "eos_token_id"):
            return "a stopping criterion takes the place of max_length or eos_token_id"
    settings: dict[str, Any] = {}
    for config in (model.generation_config, given):
        settings |= {key: value for key in _SETTINGS if (value := getattr(config, key, None)) is not None}
    for key, value in (settings | options).items():
        if key not in _FOLLOWED and key not in _WITHOUT_EFFECT and not _is_neutral(key, value):
            return f"{key} is set" if key in options else f"the generation_config sets {key}"
    return None


def _is_neutral(key: str, value: Any) -> bool:
    if value is None or (value is False and key in (*_SETTINGS, "synced_gpus")):
        return True
    if key == "logits_processor":
        return isinstance(value, list) and not value
    return isinstance(value, int | float | str) and value in _NEUTRAL.get(key, ())


def unpadded(tokens: Tensor, mask: Tensor | None) -> list[list[int]] | str:
    """Each row's own tokens, or why the rows are not plain prompts."""
    if tokens.dim() != 2 or not tokens.numel() or tokens.dtype not in (torch.int32, torch.int64):
        return "the input is not a batch of token ids"
    if mask is None:
        return tokens.tolist()
    if mask.shape != tokens.shape:
        return "the attention_mask has another shape than the tokens"
    prompts = []
    for row, marks in zip(tokens.tolist(), mask.tolist(), strict=True):
        padding = marks.count(0)
        if padding == len(row) or marks[padding:].count(1) != len(row) - padding:
            return "the attention_mask hides more than padding on the left"
        prompts.append(row[padding:])
    return prompts


class FusedLoop:
    """For one call of `generate`, as its `custom_generate`. Transformers gives the streamer the prompt, and no more."""

    def __init__(
        self,
        decoder: Decoder,
        group: ServingGroup,
        options: dict[str, Any],
        kept: PrefixCache | None,
        decline: Callable[[str], None],
        draws_as_torch: bool,
    ) -> None:
        self._draws_as_torch = draws_as_torch
        self._decoder, self._group, self._kept, self._decline = decoder, group, kept, decline
        self._streamer, self._has_criteria = options.get("streamer"), bool(options.get("stopping_criteria"))

    def __call__(self, model: Any, input_ids: Tensor, **prepared: Any) -> Tensor:
        streamer, criteria = self._streamer, prepared["stopping_criteria"]
        prompts = unpadded(input_ids, prepared.get("attention_mask"))
        rules = Rules.of(prepared["generation_config"], input_ids.shape[1], len(input_ids) * self._draws_as_torch)
        asks = self._has_criteria or any(type(each) not in (EosTokenCriteria, MaxLengthCriteria) for each in criteria)
        if self._group.size > 1:
            asks = self._agree(prompts, rules, asks)
        if isinstance(prompts, str):
            self._decline(prompts)
            with checking_positions(model):
                return type(model)._sample(model, input_ids, streamer=streamer, **prepared)
        has_ended = _asking(criteria, input_ids) if asks else None
        columns = []
        for column in decode(self._decoder, prompts, rules, self._group, has_ended, self._kept):
            columns.append(column)
            if streamer is not None:
                streamer.put(_tensor(column))
        if streamer is not None:
            streamer.end()
        if (context := context_of(model)) and max(map(len, prompts)) + len(columns) - 1 > context:
            message = "generate went beyond the model's context of %d tokens, where it may write nonsense."
            logging.getLogger("shardwise").warning(message, context)
        return torch.cat([input_ids, _tensor(columns).T.to(input_ids.device)], 1)

    def _agree(self, prompts: Any, rules: Rules, asks: bool) -> bool:
        """Whether any rank has a stopping criterion to ask."""
        if not self._group.same(xxhash.xxh3_64_intdigest(repr((prompts, rules)).encode())):
            raise UsageError(
                "The ranks of a tensor-parallel group called generate with different inputs or settings. They hold "
                "one model between them: give them the same, and split the requests by engine.data_rank."
            )
        return not self._group.same(asks) or asks


def _asking(criteria: Any, input_ids: Tensor) -> Callable[[list[int]], list[bool]]:
    def has_ended(column: list[int]) -> list[bool]:
        nonlocal input_ids
        input_ids = torch.cat([input_ids, _tensor(column).to(input_ids.device)[:, None]], 1)
        return criteria(input_ids, None).tolist()

    return has_ended


def _tensor(tokens: list[Any]) -> Tensor:
    return torch.from_numpy(np.array(tokens, np.int64))
