"""Refuses a loss that takes a rank's part of a batch's work for the whole. It would train, to other weights."""

import math
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from shardwise.comm import Mesh
from shardwise.comm.functional import starts_from_whole
from shardwise.errors import UsageError
from shardwise.layout import SEQUENCE, TENSOR
from shardwise.torch_internals import function_of, tree_leaves
from shardwise.train.zero.access.standing import StandFor
from shardwise.train.zero.params import ShardedParam

_THOROUGH_PASSES = 4  # walking the whole graph takes milliseconds, and reading a GPU's loss makes the host wait


class LossCheck:
    def __init__(self, mesh: Mesh, batches_are_cut: bool) -> None:
        self._group = mesh.group(TENSOR) if batches_are_cut else mesh.group(SEQUENCE, TENSOR)
        self._has_cuts, self._device, self._passes = mesh.size(TENSOR) > 1, mesh.device, 0
        self._last: Callable[[], Tensor | None] = lambda: None

    def __call__(self, loss: Tensor) -> None:
        if self._group.size == 1:
            return
        self._passes += 1
        thorough = self._passes <= _THOROUGH_PASSES
        if self._has_cuts:
            _check_graph(loss.grad_fn, thorough)
        if thorough or loss.is_cpu:
            self._compare(loss.detach())

    def check_running_pass(self) -> None:
        """From inside a plain `loss.backward()`. Torch does not say whose pass is under way, but its caller knows."""
        if self._group.size > 1 and (loss := _root_of_backward()) is not None and loss is not self._last():
            self._last = weakref.ref(loss)
            self(loss)

    def _compare(self, loss: Tensor) -> None:
        bounds = torch.stack([loss, -loss]).to(self._device, torch.float64)
        self._group.all_reduce(bounds, "max")
        greatest, negated_least = bounds.flatten().tolist()
        rounding = max(1e-4, 2 * torch.finfo(loss.dtype).eps)
        if bounds.isfinite().all() and not math.isclose(greatest, -negated_least, rel_tol=rounding, abs_tol=1e-4):
            raise UsageError(
                f"The ranks that run one batch have different losses, from {-negated_least:g} to {greatest:g}. "
                "Compute it from the same batch and the model's outputs, and not from activations inside a block, of "
                "which each rank has only a part."
            )


def _root_of_backward() -> Tensor | None:
    """The loss of the outermost call. On a GPU this code runs on a thread of autograd's, and the call is on another."""
    stacks = sys._current_frames()
    for thread in (threading.main_thread().ident, threading.get_ident()):
        frames = [frame for frame, _ in traceback.walk_stack(stacks[thread])] if thread in stacks else []
        for frame in reversed(frames):
            if frame.f_code is torch.autograd.backward.__code__:
                roots = tree_leaves(frame.f_locals["tensors"])
                return roots[0] if len(roots) == 1 and type(roots[0]) is Tensor and roots[0].numel() == 1 else None
    return None


def _check_graph(root: Any, thorough: bool) -> None:
    if sharded := next(_cuts_read_as_whole(root, thorough), None):
        raise UsageError(
            f"The loss reads what {sharded.name} puts out inside an attention or an MLP, but each tensor-parallel rank "
            "has only a part of that. Use the outputs of whole attentions, MLPs or blocks."
        )


def _cuts_read_as_whole(root: Any, thorough: bool) -> Iterator[ShardedParam]:
    """Walks back from the loss, and tells values that should be alike on all ranks from each rank's own work."""
    pending: list[tuple[Any, bool]] = [(root, True)]
    seen = set()
    while pending:
        node, alike = place = pending.pop()
        if node is None or place in seen or not (alike or thorough):
            continue
        seen.add(place)
        if alike and function_of(node) is StandFor and node.is_cut and not node.sharded().is_expert:
            yield node.sharded()
        alike = starts_from_whole(node) or (alike and not _may_add_up(node))
        pending += [(earlier, alike) for earlier, _ in node.next_functions]


def _may_add_up(node: Any) -> bool:
    """Whether the ranks' own work may lie behind this node: it is one of ours, or it hides other nodes."""
    function = function_of(node)
    if function is None:
        return False
    name = function.__name__.lower()
    return function.__module__.startswith("shardwise.") or "checkpoint" in name or "compiled" in name
