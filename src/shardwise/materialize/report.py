"""Naming tensors in messages."""

from collections.abc import Sequence

_SHOWN = 8


def listing(names: Sequence[str]) -> str:
    more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    return ", ".join(names[:_SHOWN]) + more
