"""The bytes that a rank moves in one optimizer step, and what a choice costs beside the others."""

from dataclasses import dataclass

import torch

from shardwise.layout import DATA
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
    host: int  # between a GPU and its host
    disk: int


def traffic_of(model: FakeModel, rehearsal: Rehearsal, choice: Choice) -> Traffic:
    units, turns = model.units(choice.mesh_shape, choice.stage), choice.accumulation_steps
    groups = units.mesh.param_groups()
    others, replicas = groups.shards.size - 1, groups.replicas.size
    own_trained = units.total(chunk_specs, trained=True)
    own_sums = units.total(lambda params: widened(chunk_specs(params)), trained=True)
    # A block is gathered for the forward pass, and again for the backward pass.
    fetched = turns * (units.total(chunk_specs) + units.total(chunk_specs, blocks=True))
    reductions = turns if choice.stage > 1 else 1
    host, disk = _offloaded(units, choice, fetched, reductions)
    return Traffic(
        gathers=others * {0: own_sums, 3: fetched}.get(choice.stage, own_trained),
        reductions=others
        * reductions
        * units.total(lambda params: reduced_specs(params, units.mesh.device), trained=True),
        replicas=2 * own_sums * (replicas - 1) // replicas,
        tensor=turns * rehearsal.sent,
        host=host if units.mesh.device.type == "cuda" else 0,
        disk=disk,
    )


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

    def link(*axes: str) -> float:
        return rates.between_hosts if units.mesh.spans_hosts(*axes) else rates.within_host

    computing = turns * rehearsal.operations / (rates.fp32 if model.dtype == torch.float32 else rates.half)
    # Each micro-batch reads the weights twice and writes their gradients. Stage 3 also copies them, twice.
    passes = turns * (7 if choice.stage == 3 else 3)
    updater = rates if choice.offload_optimizer == "none" else RATES["cpu"]
    return (
        computing
        + passes * units.total(whole_specs) / rates.memory
        + _ADAM_PASSES * units.total(gradient_specs, trained=True) / updater.memory
        + (traffic.gathers + traffic.reductions) / link(*units.mesh.param_groups().shard_axes)
        + traffic.replicas / rates.between_hosts
        + traffic.tensor / link(*units.mesh.shape.other(*DATA))
        + traffic.host / rates.to_host
        + traffic.disk * hardware.ranks_per_host / rates.disk
    )
