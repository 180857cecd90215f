"""A rank's memory, following what `train/` and `comm/` allocate."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import torch

from shardwise.recipes.plan.choices import Choice, Place
from shardwise.recipes.plan.hardware import Hardware
from shardwise.recipes.plan.share import Share
from shardwise.recipes.plan.transient import Transient
from shardwise.train.offload import swapper

# Resident in a rank of `shardwise train` before any model: Python, the CPU build of torch, transformers, a tokenizer.
_PROCESS = 490_000_000
_PEFT = 40_000_000
_GPU_CONTEXT = 1_500_000_000  # CUDA's and NCCL's own memory, which torch does not count
_GPU_HOST_PROCESS = 2_000_000_000
_HEADROOM = 0.1  # for this model's error, and for what a GPU's allocator holds but cannot use
_MOST_BUFFERS = 3  # of one size, where gathers run ahead


@dataclass(frozen=True)
class Memory:
    """Bytes of one rank. The first six add up to its peak."""

    weights: int
    gradients: int
    optimizer: int  # moments, and master copies
    gathered: int  # whole units, and the collectives' buffers
    activations: int
    process: int
    needed: int  # the peak, what that does not count, and headroom
    host: int  # a GPU rank's, in its host's memory
    disk: int

    @property
    def peak(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.gathered + self.activations + self.process


def memory_of(share: Share, transient: Transient, choice: Choice, hardware: Hardware) -> Memory:
    trained = share.trained_elements(choice.state_ranks)
    is_half = share.dtype != torch.float32
    weights = share.size(choice.shard_size if choice.stage == 3 else 1)
    gradients, optimizer = 4 * trained, (12 if is_half else 8) * trained
    away: Counter[Place] = Counter()
    if choice.offload_optimizer != "none":
        away[choice.offload_optimizer] += gradients + optimizer
        gradients = optimizer = 0
    if choice.offload_param != "none":
        away[choice.offload_param] += weights
        weights = 0
    if choice.stage < 2 and choice.accumulation_steps > 1:  # whole gradients add up until the last micro-batch
        gradients += share.size(trained_only=True)
    overlaps = choice.shard_size > 1 and (hardware.on_gpu or _gathers_cross_hosts(choice, hardware))
    gathered = _gather_buffers(share, overlaps) if choice.stage == 3 else 0
    if overlaps:
        gathered += _staging(share, choice, hardware)
        gradients += share.largest(blocks_only=True, trained_only=True)  # one reduction stays in flight
    if not hardware.on_gpu and choice.stage < 3:
        gradients += share.table_size
    passing = transient.with_export(_export(share, choice))
    process = 0 if hardware.on_gpu else _PROCESS + _PEFT * share.has_adapter + passing.holes
    buffers = _offload_buffers(share, choice) if away else 0
    parts = [weights + share.buffer_bytes, gradients + passing.gradients, optimizer, gathered, passing.activations]
    snapshot = _snapshot(share, choice)
    if hardware.on_gpu:
        outside, host = _GPU_CONTEXT, _GPU_HOST_PROCESS + away["cpu"] + buffers + snapshot
    else:
        outside, host, process = snapshot, 0, process + buffers
    needed = round((sum(parts) + process) * (1 + _HEADROOM)) + outside
    return Memory(*parts, process, needed, host, away["nvme"])  # type: ignore[call-arg]


def _offload_buffers(share: Share, choice: Choice) -> int:
    """The stream of the update, and room for the largest unit's gradients and weights, which move in one piece."""
    stream = swapper.AHEAD_BYTES + swapper.BEHIND_BYTES + 2 * swapper.BATCH_BYTES
    gradients = 4 * max(unit.trained_elements(choice.state_ranks) for unit in share.distinct_units)
    weights = max(unit.size(choice.shard_size) for unit in share.distinct_units)
    return stream + gradients * (choice.offload_optimizer != "none") + weights * (choice.offload_param != "none")


def _snapshot(share: Share, choice: Choice) -> int:
    """A periodic save copies the fp32 weights and moments that are not offloaded to the host, and keeps the room."""
    place_of_weights = choice.offload_param if share.dtype == torch.float32 else choice.offload_optimizer
    each = 4 * (place_of_weights == "none") + 8 * (choice.offload_optimizer == "none")
    return each * share.trained_elements(choice.shard_size)


def _gathers_cross_hosts(choice: Choice, hardware: Hardware) -> bool:
    return hardware.spans_hosts(choice.shard_size * choice.tensor_size)


def _gather_buffers(share: Share, overlaps: bool) -> int:
    """Units within a factor of two of each other share their buffers."""
    counts: dict[int, int] = {}
    size = 0
    for unit in sorted(share.distinct_units, key=lambda unit: -unit.size()):
        size = unit.size() if 2 * unit.size() <= size or not size else size
        counts[size] = max(counts.get(size, 1), _MOST_BUFFERS if overlaps and unit.is_block else 1)
    return sum(size * count for size, count in counts.items())


def _staging(share: Share, choice: Choice, hardware: Hardware) -> int:
    """NCCL packs each unit in flight into a table. Gloo needs room only for the gradients that it receives."""
    ranks = choice.shard_size
    if not hardware.on_gpu:
        return share.largest(trained_only=True) * (ranks - 1) // ranks
    tables = share.largest() + share.largest(blocks_only=True)
    return tables * (ranks + 1) // ranks * (4 // share.dtype.itemsize if choice.stage == 0 else 1)


def _export(share: Share, choice: Choice) -> int:
    """Writing the model assembles one weight at a time, and under tensor parallelism joins the ranks' cuts."""
    logical = 4 * max(
        (w.logical_elements for unit in share.distinct_units for w in unit.weights if w.trained), default=0
    )
    return logical if choice.tensor_size == 1 else 2 * logical + logical // choice.tensor_size
