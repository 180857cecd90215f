"""Turns a placed model's parameters into stand-ins."""

from collections.abc import Mapping

from torch import nn

from shardwise.nn.parallel_layers import become
from shardwise.parallel.cuts import UsesCuts
from shardwise.torch_internals import parameters_of
from shardwise.train.zero.access.mirrors import Mirrors
from shardwise.train.zero.access.sources import WeightSource
from shardwise.train.zero.access.tensors import shard_parameter
from shardwise.train.zero.params import ShardedParam


def shard_parameters(model: nn.Module, weights: Mapping[ShardedParam, WeightSource], mirrors: Mirrors) -> None:
    params = {id(sharded.param): sharded for sharded in weights}
    holders = [
        (module, {name: params[id(param)] for name, param in parameters_of(module).items() if id(param) in params})
        for module in model.modules()
    ]
    for sharded, weight in weights.items():
        if sharded.layout.cut is not None:
            sharded.leaf = nn.Parameter(sharded.param.data, sharded.dtype.is_floating_point or sharded.dtype.is_complex)
        mirrors.sources[weight.key] = weight
        shard_parameter(weight, mirrors)
    for module, held in holders:
        for name, sharded in held.items():
            parameters_of(module)[name] = sharded.param  # a script module holds the tensor that the object was before
        if cuts := {name: each.layout.cut for name, each in held.items() if each.layout.cut and not each.is_expert}:
            become(module, UsesCuts, cuts=cuts, group=held[next(iter(cuts))].group)
