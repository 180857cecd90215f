"""Chooses the path of each call of `generate`, and remembers it for the thread that made the call."""

import sys
import threading
from functools import partial
from typing import Any, Literal, NamedTuple

from torch import nn

from shardwise.errors import UsageError
from shardwise.infer.cpu_decoder import FusedDecoder
from shardwise.infer.cuda_graph import GraphedDecoder
from shardwise.infer.current import CurrentDecoder
from shardwise.infer.generate.context import check_prompt, checking_positions
from shardwise.infer.generate.loop import PrefixCache
from shardwise.infer.group import ServingGroup
from shardwise.policy import Policy

_OWN_GENERATE = "the model has a generate of its own"


class GenerationPath(NamedTuple):
    name: Literal["fused", "graph", "model"]
    reason: str | None = None  # why the fused decoder, or a CUDA graph, did not run


class _OfThread(threading.local):
    path: GenerationPath | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


class Generation:
    def __init__(
        self,
        model: nn.Module,
        policy: Policy | None,
        group: ServingGroup,
        graphs: bool = False,
        draws_as_torch: bool = False,
    ) -> None:
        self._group, self._last, self._draws_as_torch = group, _OfThread(), draws_as_torch
        self._current = CurrentDecoder(GraphedDecoder if graphs else FusedDecoder, model, policy, group)

    @property
    def last_path(self) -> GenerationPath | None:
        return self._last.path

    def __call__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Collective over the group, inside its `together`."""
        self._last.path = None
        if getattr(model, "generate", None) is None:
            raise UsageError(
                f"{type(model).__name__} has no generate. Call the engine itself, or use a class that has one, such "
                "as AutoModelForCausalLM."
            )
        kept = kwargs.pop("cache") if isinstance(kwargs.get("cache"), PrefixCache) else None
        inputs = args[0] if args else kwargs.get("inputs")
        check_prompt(model, inputs, kwargs)
        options = self._agreed(_covered_options(model, args, kwargs))
        decoder = options if isinstance(options, str) else self._current.get()
        if isinstance(decoder, str):
            self._decline(decoder)
            generate = partial(model.generate, *args, **kwargs)
            with checking_positions(model):
                return generate() if kept is None else kept.around(model, inputs, generate)
        from shardwise.infer.generate.fused import FusedLoop

        assert not isinstance(options, str)
        self._last.path = GenerationPath(decoder.path)
        loop = FusedLoop(decoder, self._group, options, kept, self._decline, self._draws_as_torch)
        tokens = model.generate(**{**options, "custom_generate": loop})
        if decoder.fault is not None:
            self._decline(decoder.fault)
        return tokens

    def _decline(self, reason: str) -> None:
        self._last.path = GenerationPath("model", reason)

    def _agreed(self, options: dict[str, Any] | str) -> dict[str, Any] | str:
        """If one rank must take the model's path, all do."""
        reason = options if isinstance(options, str) else None
        if self._group.size == 1 or self._group.same(reason is None):
            return options
        return next(filter(None, self._group.share(reason)))


def _covered_options(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | str:
    """The arguments by name, or why the fused loop cannot follow them."""
    if "transformers" not in sys.modules:
        return _OWN_GENERATE
    from shardwise.infer.generate import fused

    if (options := fused.by_name(args, kwargs)) is None:
        return "the arguments are not those of transformers' generate"
    return fused.uncovered_model(model) or fused.uncovered_option(model, options) or options
