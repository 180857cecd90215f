"""Keeps a decoder in step with a model that may change, as by an adapter, a cast or a hook."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from typing import Any

from torch import nn

from shardwise.infer.cpu_decoder.decoder import FusedDecoder
from shardwise.infer.cpu_decoder.layers import state_of
from shardwise.infer.group import ServingGroup
from shardwise.policy import Policy
from shardwise.torch_internals import forward_hooks


class CurrentDecoder:
    """Constructing it does nothing. Call `get` once for each generation: it looks at every module."""

    def __init__(self, model: nn.Module, policy: Policy | None = None, group: ServingGroup | None = None) -> None:
        self._model, self._policy, self._group = model, policy, group
        self._built: tuple[list[Any], FusedDecoder | str] | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._model, self._policy, self._group)  # a copy must not point into the original's weights

    def get(self) -> FusedDecoder | str:
        """The decoder of the model as it is now, or why there is none. It is the same object until the model changes.

        Collective over the group, inside its `together`.
        """
        with self._lock:
            built, group = self._built, self._group
            is_stale = built is None or built[0] != list(self._state())
            if group is not None and group.size > 1:
                is_stale = not group.same(is_stale) or is_stale
            if is_stale or built is None:
                self._built = built = None  # it holds weights that the model may have let go of
                decoder = FusedDecoder.build(self._model, self._policy, group)
                self._built = built = list(self._state()), decoder
            return built[1]

    def _state(self) -> Iterator[Any]:
        yield forward_hooks(None)
        settings = getattr(getattr(self._model, "config", None), "__dict__", {})
        yield {name: value for name, value in settings.items() if isinstance(value, int | float | str)}
        yield from map(state_of, self._model.modules())
