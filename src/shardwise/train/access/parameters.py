"""Turns a placed model's parameters into stand-ins."""

from __future__ import annotations

from collections.abc import Mapping

from torch import nn

from shardwise.nn.cuts import UsesCuts
from shardwise.nn.parallel import become
from shardwise.train.access.mirrors import Mirrors
from shardwise.train.access.sources import Weight
from shardwise.train.access.tensors import shard_parameter
from shardwise.train.slots import Slot


def shard_parameters(model: nn.Module, weights: Mapping[Slot, Weight], mirrors: Mirrors) -> None:
    slots = {id(slot.param): slot for slot in weights}
    holders = [
        (module, {name: slots[id(param)] for name, param in module._parameters.items() if id(param) in slots})
        for module in model.modules()
    ]
    for slot, weight in weights.items():
        if slot.layout.cut is not None:
            slot.leaf = nn.Parameter(slot.param.data, slot.dtype.is_floating_point or slot.dtype.is_complex)
        mirrors.sources[weight.key] = weight
        shard_parameter(weight, mirrors)
    for module, held in holders:
        for name, slot in held.items():
            module._parameters[name] = slot.param  # a script module holds the tensor that the object was before
        if cuts := {name: slot.layout.cut for name, slot in held.items() if slot.layout.cut is not None}:
            become(module, UsesCuts, cuts=cuts, group=next(iter(held.values())).group)
