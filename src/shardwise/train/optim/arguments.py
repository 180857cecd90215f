"""Calls a constructor with the `params` of a config block, and turns its complaints into ours."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from shardwise.config import did_you_mean
from shardwise.errors import ConfigError

T = TypeVar("T")


def construct(block: str, make: Callable[..., T], subject: object, params: Mapping[str, Any]) -> T:
    """`make(subject, **params)`, where `block` is the config key that the params stand under."""
    accepted = dict(list(inspect.signature(make).parameters.items())[1:])
    for name, value in params.items():
        if name not in accepted:
            raise ConfigError(f"{make.__name__} has no '{block}.params.{name}'. {did_you_mean(name, accepted)}")
        if isinstance(value, str) and value == "auto":
            raise ConfigError(
                f"'{block}.params.{name}' is \"auto\", which only the Hugging Face Trainer fills in. Give a value."
            )
        if kind := _wanted_kind(accepted[name].default, value):
            raise ConfigError(f"'{block}.params.{name}' is {value!r}. It should be {kind}.")
    for name, parameter in accepted.items():
        if parameter.default is parameter.empty and name not in params:
            raise ConfigError(f"{make.__name__} needs '{block}.params.{name}'. Add it to the config.")
    try:
        return make(subject, **params)
    except (TypeError, ValueError, IndexError, RuntimeError) as error:
        cause = str(error).rstrip(".")
        raise ConfigError(f"Cannot build {make.__name__} from '{block}.params' {dict(params)}: {cause}.") from error


def _wanted_kind(default: object, value: object) -> str | None:
    """What a value should have been, going by the default. Constructors take any text for a true switch."""
    if isinstance(default, bool):
        return None if value in (True, False) else "true or false"
    if isinstance(default, int | float) and isinstance(value, str | bool):
        return "a number"
    return None
