"""What transformers, accelerate and TRL need of `initialize` and `zero.Init`, when they import `deepspeed`."""

import functools
import inspect
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from shardwise import zero
from shardwise.compat import setup
from shardwise.compat.api.collectives import serve_in_torchs_calls
from shardwise.compat.huggingface.accelerate import sequence_size
from shardwise.materialize.marks import ZeroParamStatus
from shardwise.materialize.spread import settle
from shardwise.materialize.zero_init import spread_out
from shardwise.train.zero.access.tensors import make_plain
from shardwise.train.zero.state import owner_of
from shardwise.train.zero.whole import read_weight


class LibraryInit(zero.Init):
    def __enter__(self) -> None:
        serve_in_torchs_calls()
        super().__enter__()


@functools.wraps(setup.initialize)
def initialize(*args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(setup.initialize).bind(*args, **kwargs).arguments
    config, model = given.get("config_params"), given.get("model")
    if isinstance(config, Mapping) and "optimizer" not in config and given.get("optimizer") is None:
        # To evaluate without training, Trainer removes the optimizer's block and leaves the scheduler's.
        given["config_params"] = {key: value for key, value in config.items() if key != "scheduler"}
    if isinstance(config, Mapping) and sequence_size(config) > 1:
        given["config_params"] = setup.without_batch_of_all_ranks(dict(given["config_params"]))
    if isinstance(model, nn.Module):
        _take_back(model)
    engine, optimizer, *others = setup.initialize(**given)
    serve_in_torchs_calls()
    if optimizer is not None and engine.zero_optimization_stage() == 3:
        # TRL asks this of whatever a backward pass finds saved, which here is a gathered copy.
        torch.Tensor.ds_status = ZeroParamStatus.AVAILABLE  # type: ignore[attr-defined]
        vars(optimizer)["parameter_offload"] = _no_hooks_to_remove()
    return engine, optimizer, *others


def _take_back(model: nn.Module) -> None:
    """Leaves a stage-3 model as `zero.Init` would, for the next engine. DPO makes two, and so do two trainers."""
    owners = {zero for param in model.parameters() if (zero := owner_of(param)) is not None}
    zero = owners.pop() if len(owners) == 1 else None
    if zero is None or zero.stage3 is None or any(each.layout.cut for each in zero.params.values()):
        return
    if zero.params.keys() - set(map(id, model.parameters())) or any(s.packing for s in zero.params.values()):
        return  # `initialize` says that the model is sharded already
    zero.release()
    for sharded in zero.params.values():
        make_plain(sharded.param, read_weight(zero, sharded).to(sharded.dtype))
        settle([spread_out(sharded.param, zero.mesh)])
    zero.stage3.remove()  # also so that the old shards can be freed
    zero.stage3, zero.weights = None, {}


def _no_hooks_to_remove() -> SimpleNamespace:
    """To generate, TRL gathers all weights and takes DeepSpeed's hooks off. Ours use gathered weights as they are."""
    nothing = SimpleNamespace(named_parameters=lambda recurse: (), ds_external_parameters=tuple)
    return SimpleNamespace(module=nothing, forward_hooks=[], backward_hooks=[], _register_deepspeed_module=id)
