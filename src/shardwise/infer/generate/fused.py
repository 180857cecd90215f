"""Stands in for transformers' decoding loop, once that has checked a call and filled in its defaults."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from transformers import EosTokenCriteria, MaxLengthCriteria

from shardwise.errors import UsageError
from shardwise.infer.generate.context import checking_positions, context_of
from shardwise.infer.generate.coverage import unpadded
from shardwise.infer.generate.loop import Decoder, PrefixCache, Rules, decode
from shardwise.infer.group import ServingGroup


class FusedLoop:
    """For one call of `generate`, as its `custom_generate`. Transformers gives the streamer the prompt, and no more."""

    def __init__(
        self,
        decoder: Decoder,
        group: ServingGroup,
        options: dict[str, Any],
        kept: PrefixCache | None,
        decline: Callable[[str], None],
    ) -> None:
        self._decoder, self._group, self._kept, self._decline = decoder, group, kept, decline
        self._streamer, self._has_criteria = options.get("streamer"), bool(options.get("stopping_criteria"))

    def __call__(self, model: Any, input_ids: Tensor, **prepared: Any) -> Tensor:
        streamer, criteria = self._streamer, prepared["stopping_criteria"]
        prompts = unpadded(input_ids, prepared.get("attention_mask"))
        rules = Rules.of(prepared["generation_config"], input_ids.shape[1])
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
