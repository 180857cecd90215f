"""Which modules may edit their weights through `.data` as they run. That leaves no trace but in the values."""

import functools
import inspect
from types import CodeType
from typing import Any

from shardwise.nn.hooks import is_librarys


@functools.cache
def mentions_data(module_class: type) -> bool:
    """Whether the methods that users wrote for this class, or functions that they call, read an attribute `data`."""
    methods = (
        member
        for base in module_class.__mro__
        if not base.__module__.startswith("torch.")
        for member in vars(base).values()
        if inspect.isfunction(member) and member.__name__ not in ("__init__", "reset_parameters")
    )
    seen: set[Any] = set()
    return any(_mentions_data(method, seen) for method in methods)


def _mentions_data(function: Any, seen: set[Any]) -> bool:
    function = inspect.unwrap(function)
    if not inspect.isfunction(function) or function in seen:
        return False
    seen.add(function)
    names = _names_in(function.__code__)
    called = (function.__globals__.get(name) for name in names)
    helpers = (each for each in called if inspect.isfunction(each) and not is_librarys(each))
    return "data" in names or any(_mentions_data(helper, seen) for helper in helpers)


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if inspect.iscode(inner)))
