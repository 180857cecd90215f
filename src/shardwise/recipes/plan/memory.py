"""A rank's memory: what the engine's parts would allocate, a micro-batch's peak, and the process around them."""

from collections import Counter
from dataclasses import dataclass

import torch

from shardwise.recipes.plan.choices import Choice, Place
from shardwise.recipes.plan.fake_model import FakeModel, RankUnits
from shardwise.recipes.plan.transient import Transient
from shardwise.train.offload.swapper import stream_size
from shardwise.train.zero.all_gather import SPARES, buffer_sizes
from shardwise.train.zero.specs import (
    chunk_specs,
    gradient_specs,
    master_specs,
    moment_specs,
    reduced_specs,
    whole_specs,
    widened,
    working_specs,
)

# Resident in a rank of `shardwise train` before any model: Python, the CPU build of torch, transformers, a tokenizer.
_PROCESS = 490_000_000
_PEFT = 40_000_000
_GPU_CONTEXT = 1_500_000_000  # CUDA's and NCCL's own memory, which torch does not count
_GPU_HOST_PROCESS = 2_000_000_000
_HEADROOM = 0.1  # for this model's error, and for what a GPU's allocator holds but cannot use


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


def memory_of(model: FakeModel, transient: Transient, choice: Choice) -> Memory:
    units, on_gpu = model.units(choice.mesh_shape, choice.stage), model.mesh.device.type == "cuda"
    weights = units.total(working_specs if choice.stage == 3 else whole_specs)
    gradients = units.total(gradient_specs, trained=True)
    optimizer = units.total(master_specs, trained=True) + units.total(moment_specs, trained=True)
    away: Counter[Place] = Counter()
    buffers = 0  # of offload. A unit's gradients or weights move in one piece
    if choice.offload_optimizer != "none":
        away[choice.offload_optimizer] += gradients + optimizer
        gradients, optimizer, buffers = 0, 0, stream_size() + units.largest(gradient_specs, trained=True)
    if choice.offload_param != "none":
        away[choice.offload_param] += weights
        weights, buffers = 0, buffers + units.largest(working_specs)
    if choice.stage < 2 and choice.accumulation_steps > 1:  # whole gradients add up until the last micro-batch
        gradients += units.total(whole_specs, trained=True)
    if any(unit.overlaps for unit in units.blocks):  # one reduction stays in flight
        gradients += units.largest(whole_specs, trained=True, blocks=True)
    if not on_gpu and choice.stage < 3:
        gradients += model.table_size
    gathered = sum(_staging(part, choice.stage) for part in units.by_mesh())
    gathered += _gather_buffers(units, choice.offload_param != "none") if choice.stage == 3 else 0
    passing = transient.with_export(_export(units))
    process = 0 if on_gpu else _PROCESS + _PEFT * model.has_adapter + passing.holes
    parts = [weights + model.buffer_bytes, gradients + passing.gradients, optimizer, gathered, passing.activations]
    snapshot = _snapshot(model, choice)
    if on_gpu:
        outside, host = _GPU_CONTEXT, _GPU_HOST_PROCESS + away["cpu"] + buffers + snapshot + transient.on_host
    else:
        outside, host, process = snapshot, 0, process + buffers
    needed = round((sum(parts) + process) * (1 + _HEADROOM)) + outside
    return Memory(*parts, process, needed, host, away["nvme"])  # type: ignore[call-arg]


def _snapshot(model: FakeModel, choice: Choice) -> int:
    """A periodic save copies the fp32 weights and moments that are not offloaded to the host, and keeps the room."""
    units = model.units(choice.mesh_shape, choice.stage or 1)  # at stage 0 too, a rank saves only its own rows
    place_of_weights = choice.offload_param if model.dtype == torch.float32 else choice.offload_optimizer
    weights = units.total(lambda params: widened(working_specs(params)), trained=True) * (place_of_weights == "none")
    return weights + 2 * units.total(gradient_specs, trained=True) * (choice.offload_optimizer == "none")


def _gather_buffers(units: RankUnits, offloaded: bool) -> int:
    """One of each size, and its spares where blocks are prefetched."""
    sizes = buffer_sizes(unit for unit in units.counts if offloaded or not unit.params[0].is_resident)
    prefetched = {sizes[unit] for unit in units.blocks if unit.overlaps}
    return sum(size * (SPARES if size in prefetched else 1) for size in set(sizes.values()))


def _staging(units: RankUnits, stage: int) -> int:
    """For the largest unit in flight, and for a block beside it if the transport stages gathers too."""
    shards, gathers, needs = units.mesh.param_groups.shards, {}, {}
    for unit in units.counts:
        reduced = reduced_specs(unit.trained, units.mesh.device)
        gathered = chunk_specs(unit.params) if stage else widened(reduced)  # stage 0 gathers the gradients' sums
        gathers[unit] = shards.gather_staging(shards.size, gathered)
        needs[unit] = max(gathers[unit], shards.reduce_staging(shards.size, reduced) if reduced else 0)
    return max(needs.values()) + max((needs[unit] for unit in units.blocks if gathers[unit]), default=0)


def _export(units: RankUnits) -> int:
    """Writing the model assembles one weight at a time, and puts the ranks' cuts together."""
    sizes = ((4 * sharded.param.numel(), sharded.group.size) for unit in units.counts for sharded in unit.trained)
    return max((logical if cuts == 1 else 2 * logical + logical // cuts for logical, cuts in sizes), default=0)
