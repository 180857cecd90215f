"""Decodes a batch of prompts, token by token. Sequences that have ended leave the batch."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardwise.infer.decoding import Decoder, KVCache
from shardwise.infer.generate.context import context_is_full
from shardwise.infer.generate.sampling import Sampler
from shardwise.infer.group import ServingGroup

_FIRST_ROOM = 512  # new tokens that a cache has room for at first


class PrefixCache:
    """Given to `generate` as `cache=` with one prompt, it saves computing what that shares with the last call's text.

    For one engine and one thread. On the model's path it does not notice a change of adapter.
    """

    def __init__(self) -> None:
        self.reused = 0  # tokens, in the last call
        self._owner: Any = None
        self._cache: Any = None
        self._tokens: Sequence[int] = ()

    def take(self, owner: Any, prompt: Sequence[int]) -> Any:
        """The cache that `owner` left, if any, of which the first `reused` tokens hold. One token is left to run."""
        cache, held = (self._cache, self._tokens) if owner is self._owner else (None, ())
        self.keep(None, None, ())
        most = min(len(held), len(prompt) - 1)
        self.reused = next((place for place in range(most) if held[place] != prompt[place]), most)
        return cache

    def keep(self, owner: Any, cache: Any, tokens: Sequence[int]) -> None:
        self._owner, self._cache, self._tokens = owner, cache, tokens

    def around(self, model: Any, prompt: Tensor, generate: Callable[..., Any]) -> Any:
        """Calls the model's `generate` with transformers' cache, if that is of a kind that can be cut back."""
        from transformers.cache_utils import DynamicCache, DynamicLayer

        cache = self.take(model, prompt[0].tolist())
        if cache is None or not self.reused:
            if model.generation_config.cache_implementation or not model._supports_default_dynamic_cache():
                return generate()
            cache = DynamicCache(config=model.config)
        elif surplus := cache.get_seq_length() - self.reused:
            cache.crop(-surplus)
        tokens = generate(cache=cache, use_cache=True)
        if all(type(layer) is DynamicLayer for layer in cache.layers):
            self.keep(model, cache, tokens[0, : cache.get_seq_length()].tolist())
        return tokens


@dataclass(frozen=True)
class Rules:
    sampler: Sampler
    most: int  # new tokens
    least: int = 0  # new tokens before a stop token may come
    stops: tuple[int, ...] = ()
    padding: int | None = None  # follows a stop token

    @staticmethod
    def of(config: Any, width: int, torch_rows: int = 0) -> Rules:
        """From transformers' finished `GenerationConfig`, whose lengths count the padded prompt's `width`."""
        stops, padding = config._eos_token_tensor, config._pad_token_tensor
        stops = () if stops is None else tuple(stops.flatten().tolist())
        least = max(0, (config.min_length or 0) - width)
        return Rules(
            Sampler.of(config, torch_rows), config.max_length - width, least, stops, int(padding) if stops else None
        )


def decode(
    decoder: Decoder,
    prompts: list[list[int]],
    rules: Rules,
    group: ServingGroup,
    has_ended: Callable[[list[int]], list[bool]] | None = None,
    kept: PrefixCache | None = None,
) -> Iterator[list[int]]:
    """Yields each step's tokens, one for every prompt. `has_ended` sees them too, and may end sequences."""
    histories, longest = [array("q", prompt) for prompt in prompts], max(map(len, prompts))
    cache = _cache_for(decoder, prompts, longest + min(rules.most - 1, _FIRST_ROOM), kept)
    slots, ended = list(range(len(prompts))), set[int]()
    inputs = [prompt[held:] for prompt, held in zip(prompts, cache.lengths, strict=True)]
    barred = [token for token in rules.stops if token >= 0]
    for count in range(rules.most):
        _make_room(decoder, cache, max(len(histories[slot]) for slot in slots), longest + rules.most - 1)
        scores = decoder.step(cache, slots, inputs).numpy(force=True)
        chosen = rules.sampler.choose(scores, [histories[s] for s in slots], barred * (count < rules.least), slots)
        if group.size > 1:
            group.broadcast_on_host(agreed := torch.tensor(chosen, device="cpu"))
            chosen = agreed.tolist()
        column: list[Any] = [rules.padding] * len(prompts)
        for slot, token in zip(slots, chosen, strict=True):
            column[slot] = token
            histories[slot].append(token)
            if token in rules.stops:
                ended.add(slot)
        if has_ended is not None:
            ended.update(slot for slot, verdict in enumerate(has_ended(column)) if verdict)
        yield column
        if len(ended) == len(prompts):
            break
        if rules.padding is not None:  # with nothing to pad with, transformers lets ended sequences go on
            slots = [slot for slot in slots if slot not in ended]
        inputs = [[column[slot]] for slot in slots]
    if kept is not None:
        kept.keep(decoder, cache, histories[0][: cache.lengths[0]])


def _cache_for(decoder: Decoder, prompts: list[list[int]], capacity: int, kept: PrefixCache | None) -> KVCache:
    if kept is None or (cache := kept.take(decoder, prompts[0])) is None:
        return decoder.new_cache(len(prompts), min(capacity, decoder.context or capacity))
    cache.truncate(0, kept.reused)
    return cache


def _make_room(decoder: Decoder, cache: KVCache, length: int, most: int) -> None:
    if decoder.context is not None and length > decoder.context:
        raise context_is_full(decoder.context)
    if length > cache.capacity:
        cache.grow(min(2 * length, most))
