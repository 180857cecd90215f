"""Naming tensors in messages."""

from collections.abc import Sequence

_SHOWN = 8


def listing(names: Sequence[str]) -> str:
    more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    return ", ".join(names[:_SHOWN]) + more


def sentences(groups: dict[str, list[str]]) -> str:
    """One for each label that has any names."""
    return " ".join(f"{label}: {listing(names)}." for label, names in groups.items() if names)
