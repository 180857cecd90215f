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
    kept = share.trained_elements(choice.state_ranks)
    moved = dict.fromkeys(("none", "cpu", "nvme"), 0)
    moved[choice.offload_optimizer] += (_ADAM_BYTES + 8 * reductions - 4) * kept
    moved[choice.offload_param] += fetched + own_trained
    return Traffic(
        gathers=others * gathered,
        reductions=others * reductions * own_trained,
        replicas=2 * 4 * own_elements * (groups - 1) // groups,
        tensor=turns * rehearsal.tensor_traffic,
        host=moved["cpu"] + moved["nvme"] if hardware.on_gpu else 0,
        disk=moved["nvme"],
    )


def nominal_seconds(share: Share, rehearsal: Rehearsal, traffic: Traffic, choice: Choice, hardware: Hardware) -> float:
    """Of a step, if nothing overlapped."""
    rates, turns = RATES[hardware.device], choice.accumulation_steps

    def link(adjacent_ranks: int) -> float:
        return rates.between_hosts if hardware.spans_hosts(adjacent_ranks) else rates.within_host

    computing = turns * rehearsal.operations / (rates.fp32 if share.dtype == torch.float32 else rates.half)
    # Each micro-batch reads the weights twice and writes their gradients. Stage 3 also copies them, twice.
    passes = turns * (7 if choice.stage == 3 else 3)
    streamed = passes * share.size() + _ADAM_BYTES * share.trained_elements(choice.state_ranks)
    return (
        computing
        + streamed / rates.memory
        + (traffic.gathers + traffic.reductions) / link(choice.shard_size * choice.tensor_size)
        + traffic.replicas / rates.between_hosts
        + traffic.tensor / link(choice.tensor_size)
        + traffic.host / rates.to_host
        + traffic.disk * hardware.ranks_per_host / rates.disk
    )
