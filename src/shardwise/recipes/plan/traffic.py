"""The bytes that a rank moves in one optimizer step, and what a choice costs beside the others."""

from dataclasses import dataclass

import torch

from shardwise.recipes.plan.choices import Choice
from shardwise.recipes.plan.hardware import RATES, Hardware
from shardwise.recipes.plan.rehearsal import Rehearsal
from shardwise.recipes.plan.share import Share

_ADAM_BYTES = 28  # for each element: it reads four fp32 values, and writes three


@dataclass(frozen=True)
class Traffic:
    """What a rank sends to other ranks. It receives as much. Offload counts both directions."""

    gathers: int
    reductions: int
    replicas: int  # between the groups of hybrid sharding
    tensor: int
    host: int  # between a GPU and its host
    disk: int


def traffic_of(share: Share, rehearsal: Rehearsal, choice: Choice, hardware: Hardware) -> Traffic:
    ranks, turns = choice.shard_size, choice.accumulation_steps
    others, groups = ranks - 1, choice.data_size // ranks
    own_trained, own_elements = share.size(ranks, trained_only=True), share.trained_elements(ranks)
    # A block is gathered for the forward pass, and again for the backward pass.
    fetched = turns * (share.size(ranks) + share.size(ranks, blocks_only=True))
    gathered = {0: 4 * own_elements, 3: fetched}.get(choice.stage, own_trained)
    reductions = turns if choice.stage > 1 else 1
    host, disk = _offloaded(share, choice, fetched, reductions)
    return Traffic(
        gathers=others * gathered,
        reductions=others * reductions * own_trained,
        replicas=2 * 4 * own_elements * (groups - 1) // groups,
        tensor=turns * rehearsal.tensor_traffic,
        host=host if hardware.on_gpu else 0,
        disk=disk,
    )


def _offloaded(share: Share, choice: Choice, fetched: int, reductions: int) -> tuple[int, int]:
    """Bytes between the device and the host, and between the host and the disk. The update runs on the host."""
    if choice.offload_optimizer == "none":
        return 0, 0
    kept, is_half = share.trained_elements(choice.state_ranks), share.dtype != torch.float32
    # The first reduction only writes its shard. Stage 0 then gathers the other ranks' sums into it.
    gradients = 4 * kept * (2 * (reductions + (choice.stage == 0 and choice.data_size > 1)) - 1)
    state = kept * (4 + 16 + 8 * is_half)  # the gradient is read; the moments and any master copy also go back
    # The update reads a weight too, if that is its own master or may have been edited.
    updated = kept * share.dtype.itemsize * (1 if is_half and choice.stage == 3 else 2)
    host = gradients + (updated if choice.offload_param == "none" else fetched)
    disk = (gradients + state) * (choice.offload_optimizer == "nvme")
    return host, disk + (fetched + updated) * (choice.offload_param == "nvme")


def nominal_seconds(share: Share, rehearsal: Rehearsal, traffic: Traffic, choice: Choice, hardware: Hardware) -> float:
    """Of a step, if nothing overlapped."""
    rates, turns = RATES[hardware.device], choice.accumulation_steps

    def link(adjacent_ranks: int) -> float:
        return rates.between_hosts if hardware.spans_hosts(adjacent_ranks) else rates.within_host

    computing = turns * rehearsal.operations / (rates.fp32 if share.dtype == torch.float32 else rates.half)
    # Each micro-batch reads the weights twice and writes their gradients. Stage 3 also copies them, twice.
    passes = turns * (7 if choice.stage == 3 else 3)
    updater = rates if choice.offload_optimizer == "none" else RATES["cpu"]
    return (
        computing
        + passes * share.size() / rates.memory
        + _ADAM_BYTES * share.trained_elements(choice.state_ranks) / updater.memory
        + (traffic.gathers + traffic.reductions) / link(choice.shard_size * choice.tensor_size)
        + traffic.replicas / rates.between_hosts
        + traffic.tensor / link(choice.tensor_size)
        + traffic.host / rates.to_host
        + traffic.disk * hardware.ranks_per_host / rates.disk
    )
