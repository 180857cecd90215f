"""Gives the model's and the optimizer's `zero_grad` a meaning, now that the gradients are no longer in `p.grad`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any


class ClearsShardsToo:
    """Stands in for `owner.zero_grad`. A copy or a pickle of the owner gets the plain method back."""

    def __init__(self, owner: Any, drop_gradients: Callable[[], None]) -> None:
        self._owner, self._drop_gradients = owner, drop_gradients
        vars(owner)["zero_grad"] = self

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self._drop_gradients()
        type(self._owner).zero_grad(self._owner, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (type(self._owner).zero_grad, self._owner)

    def remove(self) -> None:
        vars(self._owner).pop("zero_grad", None)
