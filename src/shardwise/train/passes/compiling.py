"""`compile`: one compiled function for all blocks of a class."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from shardwise.comm.functional import OPERATORS
from shardwise.config.schema import Recompute
from shardwise.torch_internals import compile_errors, compiler_settings
from shardwise.train.passes.recompute import kept_operators

BACKEND = "inductor"
_EXPLANATION = "Explanation: "
_OPTIONS: dict[str, Any] = {"fallback_random": True}  # dropout draws as it does eagerly


class CannotCompile(Exception):
    pass


class CompiledBlocks:
    """The first length gets static code, and the second gets code for all. Inductor keeps both on disk."""

    def __init__(self, recompute: Recompute, has_collectives: bool, whole: bool = True) -> None:
        self._whole = whole
        # Torch counts and limits the versions of a code object, so each class of blocks gets its own.
        template = _whole if recompute == "none" else _recomputing
        function = types.FunctionType(template.__code__.replace(), template.__globals__)
        options = _OPTIONS if BACKEND == "inductor" else None
        self._function = torch.compile(function, fullgraph=whole, backend=BACKEND, options=options)
        # The compiler cannot repeat an operator whose order it must keep.
        kept = [*(kept_operators() if recompute == "selective" else ()), *(OPERATORS if has_collectives else ())]
        self._options = {"context_fn": functools.partial(create_selective_checkpoint_contexts, kept)} if kept else {}

    def __call__(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            with compiler_settings(lenient=not self._whole):
                return self._function(forward, args, kwargs, self._options)
        except compile_errors() as error:
            lines = [line.strip() for line in str(error).strip().splitlines()]
            explained = (line.removeprefix(_EXPLANATION) for line in lines if line.startswith(_EXPLANATION))
            cause = next(explained, " ".join(lines[:2]))
            raise CannotCompile(cause[:300].rstrip(".")) from error


def _whole(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], _: dict[str, Any]) -> Any:
    return forward(*args, **kwargs)


def _recomputing(
    forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], options: dict[str, Any]
) -> Any:
    """Inside the graph, where the compiler drops what the backward pass does not need of the recomputation."""
    return checkpoint(lambda: forward(*args, **kwargs), use_reentrant=False, **options)
