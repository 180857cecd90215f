"""Methods of the user's model and optimizer that an engine takes over."""

import functools
from collections.abc import Callable
from typing import Any


class Override:
    """Stands in for a method of `owner`, which it hands to `around`. A copy or a pickle gets the plain one back."""

    def __init__(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        self._owner, self._name, self._around, self.replaced = owner, name, around, vars(owner).get(name)
        functools.update_wrapper(self, getattr(owner, name), updated=())
        vars(owner)[name] = self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._around(self.__wrapped__, *args, **kwargs)  # type: ignore[attr-defined]

    def __reduce__(self) -> tuple[Any, ...]:
        if self.replaced is not None:
            return functools.partial, (self.replaced,)
        if not hasattr(type(self._owner), self._name):  # a wrapper passes the name on, as PEFT's does
            return functools.partial, (self.__wrapped__,)  # type: ignore[attr-defined]
        return functools.partial, (getattr(type(self._owner), self._name), self._owner)

    def remove(self) -> None:
        if vars(self._owner).get(self._name) is self:
            del vars(self._owner)[self._name]
            if self.replaced is not None:
                vars(self._owner)[self._name] = self.replaced
