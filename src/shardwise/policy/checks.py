"""Checks of a declaration's fields, made when it is written down."""

from collections.abc import Mapping, Sequence
from typing import Any

from shardwise.errors import ConfigError


def is_name(value: object) -> bool:
    return isinstance(value, str) and all(value.split("."))


def require(holds: bool, declaration: object, field: str, wanted: str) -> None:
    if not holds:
        raise ConfigError(
            f"{type(declaration).__name__}'s {field} must be {wanted}, not {getattr(declaration, field)!r}."
        )


def require_names(declaration: object, *fields: str, optional: bool = False) -> None:
    for field in fields:
        value = getattr(declaration, field)
        require(is_name(value) or (optional and value is None), declaration, field, "a module's dotted name")


def freeze_names(declaration: object, field: str) -> None:
    """Makes a tuple of one name or several: a list would leave the declaration open to change."""
    value = getattr(declaration, field)
    names = (value,) if isinstance(value, str) else value
    require(isinstance(names, Sequence) and all(map(is_name, names)), declaration, field, "dotted names")
    object.__setattr__(declaration, field, tuple(names))


def freeze_mapping(declaration: object, field: str) -> None:
    """Makes a tuple of pairs of a mapping whose keys are names."""
    try:
        mapping: Mapping[Any, Any] | None = dict(getattr(declaration, field))
    except (TypeError, ValueError):
        mapping = None
    require(mapping is not None and all(map(is_name, mapping)), declaration, field, "a dict with dotted names as keys")
    object.__setattr__(declaration, field, tuple((mapping or {}).items()))
