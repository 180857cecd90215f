"""The bytes that a rank moves in one optimizer step, and what a choice costs beside the others."""

from dataclasses import dataclass
from typing import Any

import torch

from shardwise.layout import EXPERT, REPLICA, SEQUENCE, SHARDING, TENSOR
from shardwise.recipes.plan.choices import Choice
from shardwise.recipes.plan.fake_model import FakeModel, RankUnits
from shardwise.recipes.plan.hardware import RATES, Hardware
from shardwise.recipes.plan.rehearsal import Rehearsal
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

_ADAM_PASSES = 7  # it reads four tensors like the gradient, and writes three


@dataclass(frozen=True)
class Traffic:
    """What a rank sends to other ranks. It receives as much. Offload counts both directions."""

    gathers: int
    reductions: int
    replicas: int  # between the groups of hybrid sharding
    tensor: int
    sequence: int
    experts: int  # tokens, if all experts get as many
    host: int  # between a GPU and its host
    disk: int


def traffic_of(model: FakeModel, rehearsal: Rehearsal, choice: Choice) -> Traffic:
    units, turns = model.units(choice.mesh_shape, choice.stage), choice.accumulation_steps
    of_state = map(sum, zip(*(_of_state(part, choice) for part in units.by_mesh()), strict=True))
    of_tokens = (turns * rehearsal.sent[axis] for axis in (TENSOR, SEQUENCE, EXPERT))
    host, disk = _offloaded(units, choice, _fetched(units, choice), turns if choice.stage > 1 else 1)
    return Traffic(*of_state, *of_tokens, host if units.mesh.device.type == "cuda" else 0, disk)  # type: ignore[call-arg]


def _fetched(units: RankUnits, choice: Choice) -> int:
    """A block is gathered for the forward pass, and again for the backward pass."""
    return choice.accumulation_steps * (units.total(chunk_specs) + units.total(chunk_specs, blocks=True))


def _of_state(units: RankUnits, choice: Choice) -> tuple[int, int, int]:
    """The gathers, the reductions and the sums between replicas, of units that lie on one mesh."""
    groups = units.mesh.param_groups
    others, replicas = groups.shards.size - 1, groups.replicas.size
    own_sums = units.total(lambda params: widened(chunk_specs(params)), trained=True)
    gathered = {0: own_sums, 3: _fetched(units, choice)}.get(choice.stage, units.total(chunk_specs, trained=True))
    reduced = units.total(lambda params: reduced_specs(params, units.mesh.device), trained=True)
    reductions = choice.accumulation_steps if choice.stage > 1 else 1
    return others * gathered, others * reductions * reduced, 2 * own_sums * (replicas - 1) // replicas


def _offloaded(units: RankUnits, choice: Choice, fetched: int, reductions: int) -> tuple[int, int]:
    """Bytes between the device and the host, and between the host and the disk. The update runs on the host."""
    if choice.offload_optimizer == "none":
        return 0, 0
    sums, masters = units.total(gradient_specs, trained=True), units.total(master_specs, trained=True)
    # The first reduction only writes its shard. Stage 0 then gathers the other ranks' sums into it.
    gradients = sums * (2 * (reductions + (choice.stage == 0 and choice.data_size > 1)) - 1)
    state = sums + 2 * (masters + units.total(moment_specs, trained=True))  # all are read, and the last two go back
    # The update reads a weight too, if that is its own master or may have been edited.
    updated = units.total(working_specs, trained=True) * (1 if masters and choice.stage == 3 else 2)
    host = gradients + (updated if choice.offload_param == "none" else fetched)
    disk = (gradients + state) * (choice.offload_optimizer == "nvme")
    return host, disk + (fetched + updated) * (choice.offload_param == "nvme")


def nominal_seconds(
    model: FakeModel, rehearsal: Rehearsal, traffic: Traffic, choice: Choice, hardware: Hardware
) -> float:
    """Of a step, if nothing overlapped."""
    rates, turns = RATES[hardware.device], choice.accumulation_steps
    units = model.units(choice.mesh_shape, choice.stage)

    def link(mesh: Any, *axes: str) -> float:
        return rates.between_hosts if mesh.spans_hosts(*axes) else rates.within_host

    def of_state(part: RankUnits) -> float:
        gathers, reductions, replicas = _of_state(part, choice)
        return (gathers + reductions) / link(part.mesh, *SHARDING) + replicas / link(part.mesh, REPLICA)

    computing = turns * rehearsal.operations / (rates.fp32 if model.dtype == torch.float32 else rates.half)
    # Each micro-batch reads the weights twice and writes their gradients. Stage 3 also copies them, twice.
    passes = turns * (7 if choice.stage == 3 else 3)
    updater = rates if choice.offload_optimizer == "none" else RATES["cpu"]
    return (
        computing
        + passes * units.total(whole_specs) / rates.memory
        + _ADAM_PASSES * units.total(gradient_specs, trained=True) / updater.memory
        + sum(map(of_state, units.by_mesh()))
        + traffic.tensor / link(units.mesh, TENSOR)
        + traffic.sequence / link(units.mesh, SEQUENCE)
        + traffic.experts / link(units.mesh.of_experts(choice.expert_size), EXPERT)
        + traffic.host / rates.to_host
        + traffic.disk * hardware.ranks_per_host / rates.disk
    )
