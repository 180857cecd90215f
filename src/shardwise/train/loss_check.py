"""Refuses a loss that takes a tensor-parallel rank's part for the whole. It would train, to other weights."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from shardwise.comm import Mesh
from shardwise.errors import UsageError
from shardwise.nn.collectives import starts_from_whole
from shardwise.train.sharding import owner_of
from shardwise.train.slots import Slot
from shardwise.train.stage3 import StandFor

_THOROUGH_PASSES = 4  # walking the whole graph takes milliseconds, and reading a GPU's loss makes the host wait


class LossCheck:
    def __init__(self, mesh: Mesh) -> None:
        self._group, self._device, self._passes = mesh.group, mesh.device, 0

    def __call__(self, loss: Tensor) -> None:
        if self._group.size == 1:
            return
        self._passes += 1
        thorough = self._passes <= _THOROUGH_PASSES
        if slot := next(_cuts_read_as_whole(loss, thorough), None):
            raise UsageError(
                f"The loss reads {slot.name} other than through its layer, but each tensor-parallel rank has only a "
                "part of it. Call the layer, and for a penalty on the weights use the optimizer's weight_decay."
            )
        if thorough or loss.is_cpu:
            self._compare(loss.detach())

    def _compare(self, loss: Tensor) -> None:
        bounds = torch.stack([loss, -loss]).to(self._device, torch.float64)
        self._group.all_reduce(bounds, "max")
        greatest, negated_least = bounds.flatten().tolist()
        rounding = max(1e-4, 2 * torch.finfo(loss.dtype).eps)
        if bounds.isfinite().all() and not math.isclose(greatest, -negated_least, rel_tol=rounding, abs_tol=1e-4):
            raise UsageError(
                f"The ranks of a tensor-parallel group have different losses, from {-negated_least:g} to {greatest:g}. "
                "Compute it from the same batch and the model's outputs, and not from a cut weight or from activations "
                "inside an attention or an MLP, of which each rank has only a part."
            )


def _cuts_read_as_whole(loss: Tensor, thorough: bool) -> Iterator[Slot]:
    """Walks back from the loss, and tells values that should be alike on all ranks from each rank's own work."""
    pending: list[tuple[Any, bool]] = [(loss.grad_fn, True)]
    seen = set()
    while pending:
        node, alike = place = pending.pop()
        if node is None or place in seen or not (alike or thorough):
            continue
        seen.add(place)
        param = getattr(node, "variable", None)
        if alike and param is not None and (owner := owner_of(param)) is not None:
            slot = owner.slots[id(param)]
            if slot.layout.cut is not None:
                yield slot
        alike = starts_from_whole(node) or (alike and not _may_add_up(node))
        pending += [(earlier, alike) for earlier, _ in node.next_functions]


def _may_add_up(node: Any) -> bool:
    """Whether the ranks' own work may lie behind this node: it is one of ours, or it hides other nodes."""
    function = getattr(node, "_forward_cls", None)
    if function is None or function is StandFor:
        return False
    name = function.__name__.lower()
    return function.__module__.startswith("shardwise.") or "checkpoint" in name or "compiled" in name
