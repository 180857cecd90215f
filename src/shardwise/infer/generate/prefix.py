"""Keys and values that outlive a call of `generate`, for a conversation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor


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
