"""Whether a script has added code of its own to the calls of some modules, or to their gradients."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from shardwise.torch_internals import accumulation_hooks, backward_hooks, forward_hooks, grad_hooks, parameters_of

_LIBRARIES = ("torch.", "transformers.", "shardwise.")  # whose hooks touch no weight, and act alike on all ranks


def is_librarys(hook: Any) -> bool:
    """The engine's own `forward` of a module goes by what it stands in for."""
    if (hook := getattr(hook, "replaced", hook)) is None:
        return True
    return (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith(_LIBRARIES)


def has_forward_hooks(modules: Iterable[nn.Module]) -> bool:
    """Or a `forward` that was replaced."""
    hooks = forward_hooks(None)
    for module in modules:
        hooks += forward_hooks(module)
        if "forward" in module.__dict__:
            hooks.append(module.__dict__["forward"])
    return not all(map(is_librarys, hooks))


def has_backward_hooks(modules: Iterable[nn.Module], of_weights: bool = True) -> bool:
    hooks = []
    for module in modules:
        hooks += backward_hooks(module)
        for param in parameters_of(module).values() if of_weights else ():
            if param is not None:
                hooks += [*grad_hooks(param).values(), *accumulation_hooks(param).values()]
    return not all(map(is_librarys, hooks))
