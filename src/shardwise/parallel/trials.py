"""Runs a part of a model to learn what it does, and leaves no trace of that."""

import contextvars
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from shardwise.nn.hooks import is_librarys
from shardwise.parallel.agreement import generators_for
from shardwise.torch_internals import buffers_of, only_forward_hooks

T = TypeVar("T")
_alone = contextvars.ContextVar("alone", default=False)


def try_out(modules: Sequence[nn.Module], device: torch.device, run: Callable[[], T], alone: bool = False) -> T:
    """No hook of the script's sees it, and transformers records no output. If `alone`, no token goes to an expert."""
    with ExitStack() as undo:
        undo.enter_context(only_forward_hooks(modules, is_librarys))
        undo.enter_context(scratch_buffers(modules))
        for generator in generators_for(device):
            undo.callback(generator.set_state, generator.get_state())
        for module in modules:
            undo.callback(_restorer(module))
        context = contextvars.Context()
        context.run(_alone.set, alone)
        return context.run(run)


def is_tried_alone() -> bool:
    return _alone.get()


@contextmanager
def scratch_buffers(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Statistics are vectors. A matrix is a mask or a table, which is large and stays as it is."""
    held = [(buffers_of(each), dict(buffers_of(each))) for each in modules]
    for buffers, _ in held:
        buffers.update({key: each.clone() for key, each in buffers.items() if each is not None and each.dim() < 2})
    try:
        yield
    finally:
        for buffers, originals in held:
            buffers.update(originals)


def _restorer(module: nn.Module) -> Callable[[], None]:
    """For what a module notes on itself, such as a count of calls or a list of losses."""
    kinds = (int, float, list, Tensor, type(None))
    notes: dict[str, Any] = {key: value for key, value in vars(module).items() if isinstance(value, kinds)}
    lists = [(value, list(value)) for value in notes.values() if isinstance(value, list)]

    def restore() -> None:
        vars(module).update(notes)
        for held, items in lists:
            held[:] = items

    return restore
