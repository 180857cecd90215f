"""Keeps transformers' `generate` in step over the ranks of a tensor-parallel group. Imports transformers."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
import xxhash
from transformers import StoppingCriteriaList

from shardwise.errors import ConfigError, UsageError
from shardwise.infer.group import ServingGroup, ending_on_error
from shardwise.parallel.agreement import CallCheck


class _AgreedCriteria(StoppingCriteriaList):
    """A sequence ends when any rank says so: their clocks differ, and a user's criterion may run on one rank only."""

    group: ServingGroup

    def __call__(self, input_ids: torch.Tensor, scores: Any, **kwargs: Any) -> torch.Tensor:
        done = super().__call__(input_ids, scores, **kwargs)
        mine = torch.stack([input_ids[:, -1], done.to(input_ids.dtype)]).tolist()
        if self.group.same(xxhash.xxh3_64_intdigest(repr(mine).encode())):
            return done
        tokens, verdicts = zip(*self.group.share(mine), strict=True)
        if any(theirs != tokens[0] for theirs in tokens):
            raise UsageError(
                "The ranks of a tensor-parallel group chose different tokens. Give generate the same arguments and "
                "logits processors on each of them."
            )
        return torch.tensor(verdicts, device=done.device).bool().any(0)


def keep_in_step(model: Any, group: ServingGroup) -> None:
    """Changes the object and not its class, by whose name transformers looks things up."""
    kind = type(model)
    own_generate = vars(model).get("generate")

    @functools.wraps(kind.generate)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        with ending_on_error(kwargs.get("streamer")), group.together("generate"):
            settings = (kwargs.get("generation_config"), self.generation_config)
            caches = (kwargs.get("cache_implementation"), *(getattr(s, "cache_implementation", None) for s in settings))
            if "paged" in caches:
                _refuse_paged_cache()
            if kwargs.get("synced_gpus"):
                kwargs["synced_gpus"] = False  # a group is in step anyway, and must not wait for other groups
            CallCheck(group, (), outermost=False)(self, (), {})  # a draft model samples before this one is called
            return own_generate(*args, **kwargs) if own_generate else kind.generate(self, *args, **kwargs)

    def stopping_criteria(self: Any, *args: Any, **kwargs: Any) -> _AgreedCriteria:
        criteria = _AgreedCriteria(kind._get_stopping_criteria(self, *args, **kwargs))
        criteria.group = group
        return criteria

    generate.kept_in_step = own_generate or kind.generate  # type: ignore[attr-defined]
    methods: dict[str, Callable[..., Any]] = {
        "generate": generate,
        "_get_stopping_criteria": stopping_criteria,
        "init_continuous_batching": _refuse_paged_cache,
        "_get_static_cache_init_shape": _decline,  # it would count the config's heads; the first keys tell ours
        "_valid_auto_compile_criteria": _decline,  # the collectives are not captured in a graph
    }
    for name, method in methods.items():
        if hasattr(kind, name):
            setattr(model, name, MethodType(method, model))


def _decline(*_: Any, **__: Any) -> None:
    return None


def _refuse_paged_cache(*_: Any, **__: Any) -> None:
    raise ConfigError(
        "A paged cache (continuous batching) does not work on a model that is split over ranks. Call generate with a "
        "left-padded batch and the dynamic or the static cache."
    )
