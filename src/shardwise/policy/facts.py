"""A fact in a policy is a plain value, the name of a config attribute, or a function of the config and the layer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeAlias, TypeVar

from shardwise.errors import ConfigError

T = TypeVar("T")
Fact: TypeAlias = T | str | Callable[[Any, int], T]

_MISSING = object()


@dataclass(frozen=True)
class Facts:
    """Gives the values of facts for one block."""

    config: Any
    layer: int = 0

    def value(self, fact: Any, field: str, words: tuple[str, ...] = ()) -> Any:
        """A string names a config attribute, unless it is one of the field's own `words`."""
        if callable(fact):
            return fact(self.config, self.layer)
        if not isinstance(fact, str) or fact in words:
            return fact
        value = self.config
        for part in fact.split("."):
            value = value.get(part, _MISSING) if isinstance(value, Mapping) else getattr(value, part, _MISSING)
            if value is _MISSING:
                lack = "the model has no config" if self.config is None else "the config has no such attribute"
                remedy = f"Give one of {', '.join(map(repr, words))}" if words else "Give the value itself"
                raise ConfigError(f"The policy's {field} is '{fact}', but {lack}. {remedy}, or an attribute's name.")
        return value

    def size(self, fact: Any, field: str, default: int | None = None) -> int:
        """A positive whole number. `default` stands in for None, which configs use for "the usual"."""
        value = self.value(fact, field)
        value = default if value is None else value
        if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
            raise ConfigError(f"The policy's {field} must come to a positive whole number, not {value!r}.")
        return int(value)

    def word(self, fact: Any, field: str, words: tuple[str, ...]) -> Any:
        value = self.value(fact, field, words)
        if value is not None and value not in words:
            raise ConfigError(f"The policy's {field} must be one of {', '.join(map(repr, words))}, not {value!r}.")
        return value
