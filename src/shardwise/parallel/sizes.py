"""Tells a module's own code that it has fewer heads."""

import functools
from typing import TYPE_CHECKING, Any

from torch import nn

from shardwise.comm import Group
from shardwise.errors import ModelError
from shardwise.policy.plan import HeadArgument


class Overlay:
    """An object with some attributes changed. The rest follow the original, in which they may still change."""

    def __init__(self, original: Any) -> None:
        self._original = original

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_original":
            raise AttributeError(name)
        return getattr(self._original, name)

    if TYPE_CHECKING:

        def __setattr__(self, name: str, value: Any) -> None: ...


def apply_setting(module: nn.Module, attribute: str, value: Any) -> None:
    holder, _, name = attribute.rpartition(".")
    if holder and not isinstance(getattr(module, holder), Overlay):
        setattr(module, holder, Overlay(getattr(module, holder)))
    setattr(getattr(module, holder) if holder else module, name, value)


def slice_head_argument(module: nn.Module, argument: HeadArgument, group: Group) -> None:
    start, stop, _ = argument.heads.span(group.size, group.rank)
    heads = slice(start, stop) if stop > start else slice(0, 1)  # an idle rank computes one head in vain
    module.register_forward_pre_hook(functools.partial(_own_heads, argument, heads), with_kwargs=True)


def _own_heads(argument: HeadArgument, heads: slice, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    if argument.keyword not in kwargs:
        raise ModelError(
            f"The policy expects {argument.module} to get {argument.keyword}= by keyword. Mend the policy."
        )
    if (whole := kwargs[argument.keyword]) is None:
        return None
    return args, {**kwargs, argument.keyword: whole.unflatten(0, (-1, argument.heads.size))[:, heads].flatten(0, 1)}
