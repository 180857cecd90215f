"""The ranks that run one batch agree once as they enter a block, forward or backward, for all collectives in it."""

import sys
import weakref
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from shardwise.comm import Group
from shardwise.errors import RankError
from shardwise.nn.hooks import has_backward_hooks, has_forward_hooks, is_librarys
from shardwise.parallel.sequence.tokens import in_graph
from shardwise.torch_internals import backward_id, grad_hooks, is_transformed, outside_transforms, tree_leaves

# For a block's name, what lists the units that are yet to be gathered for it. The agreement brings them along.
Unshard = Callable[[str], Callable[[], Sequence[int]]]


def agree_by_block(
    blocks: Mapping[str, nn.Module], group: Group, unshard: Unshard | None = None
) -> list[RemovableHandle]:
    handles = []
    for name, block in blocks.items() if group.partners.size > 1 else ():
        if not isinstance(block, torch.jit.ScriptModule):
            gate = _Gate(name, list(block.modules()), group, unshard)
            handles.append(block.register_forward_pre_hook(gate.enter, prepend=True, with_kwargs=True))
            handles.append(block.register_forward_hook(gate.leave, always_call=True))
    return handles


class _Gate:
    """A script's hook may act on one rank alone, so a block that has one goes on agreeing before each collective."""

    def __init__(self, name: str, modules: Sequence[nn.Module], group: Group | None, unshard: Unshard | None) -> None:
        self._name, self._modules, self._group, self._unshard = name, modules, group, unshard
        self._outer: list[tuple[tuple[int, int] | None, BaseException | None]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        """In a copy of the model it does nothing."""
        return _Gate, ("", (), None, None)

    @torch.compiler.disable
    def enter(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._group is None:
            return
        partners = self._group.partners
        self._outer.append((partners.cover, sys.exception()))
        if self._covers:  # the block is being recomputed
            return
        given = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        inputs = list(map(in_graph, given))
        hooked = has_forward_hooks(self._modules) or (torch.is_grad_enabled() and has_backward_hooks(self._modules))
        hooked = hooked or not all(is_librarys(hook) for each in inputs for hook in grad_hooks(each).values())
        shapes = [tuple(each.shape) for each in given[:1]]
        self._agree(f"{self._name} on inputs of {shapes}", hooked or is_transformed())
        if self._covers and inputs and inputs[0].grad_fn is not None:
            inputs[0].register_hook(_Weakly(self._leave_backward))

    @torch.compiler.disable
    def leave(self, _: nn.Module, __: Any, output: Any) -> None:
        if self._group is None or not self._outer:
            return
        partners, covered = self._group.partners, self._covers
        partners.cover, handled = self._outer.pop()
        if (error := sys.exception()) is not handled and not self._covers:
            partners.left_by = f"{type(error).__name__}: {error}"
        for tensor in tree_leaves(output) if covered and not self._covers else ():
            if isinstance(tensor, Tensor) and (node := in_graph(tensor).grad_fn) is not None:
                node.register_prehook(_Weakly(self._enter_backward))  # after any hook of the tensor

    @property
    def _covers(self) -> bool:
        return self._group is not None and self._group.partners.cover == (backward_id(), id(self))

    def _enter_backward(self) -> None:
        if not self._covers:
            self._agree(f"the backward pass of {self._name}", has_backward_hooks(self._modules))

    def _leave_backward(self) -> None:
        if self._group is not None and self._covers:
            self._group.partners.cover = None

    def _agree(self, place: str, hooked: bool) -> None:
        assert self._group is not None
        partners = self._group.partners
        partners.cover = None
        with outside_transforms():
            missing = tuple if self._unshard is None else self._unshard(self._name)
            values = partners.agree(2 * zlib.crc32(place.encode(errors="replace")) + hooked, missing)
        if len({value // 2 for value in values}) > 1:
            raise RankError(
                f"The ranks that run one batch took different paths: this one is at {place}, and another is "
                "not. They must make the same calls on the model and on its logits, with the same inputs."
            )
        if not any(value % 2 for value in values):
            partners.cover = backward_id(), id(self)


class _Weakly:
    """A tensor's hook. The garbage collector cannot see through a graph, and the model may hold one."""

    __torch_unserializable__ = True

    def __init__(self, method: Callable[[], None]) -> None:
        self._method = weakref.WeakMethod(method)

    @torch.compiler.disable
    def __call__(self, _: Any) -> None:
        if (method := self._method()) is not None:
            method()
