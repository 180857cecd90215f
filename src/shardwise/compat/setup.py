"""`initialize`, with what DeepSpeed's calls before it have left on the model: `zero.Init` and `tp_model_init`."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch
from torch import nn

from shardwise import train
from shardwise.comm import get_mesh, init_distributed
from shardwise.compat.engine import as_deepspeeds
from shardwise.config import ConfigSource, read_config
from shardwise.errors import ConfigError
from shardwise.materialize.precision import cast_dtypes
from shardwise.materialize.zero_init import handing_over

_ASKED_SIZE = "_shardwise_tensor_size"
_SIGNATURE = inspect.signature(train.initialize)


def tp_model_init(
    model: nn.Module, tp_size: int, dtype: torch.dtype | None, config: ConfigSource | None = None
) -> nn.Module:
    """Casts `model`, and asks `initialize` to split it over `tp_size` ranks. `initialize` reads the config itself."""
    if not isinstance(model, nn.Module) or isinstance(tp_size, bool) or not isinstance(tp_size, int) or tp_size < 1:
        raise ConfigError(f"tp_model_init takes a module and a positive tp_size, not {tp_size!r}.")
    vars(model)[_ASKED_SIZE] = tp_size
    dtypes = cast_dtypes(model, dtype)
    for name, param in model.named_parameters():
        if param.dtype != dtypes[name]:
            param.data = param.data.to(dtypes[name])
    return model


@functools.wraps(train.initialize)
def initialize(*args: Any, **kwargs: Any) -> Any:
    given = arguments_of(args, kwargs)
    if isinstance(given.get("model"), nn.Module) and _ASKED_SIZE in vars(given["model"]):
        _add_tensor_size(given, vars(given["model"])[_ASKED_SIZE])
    with handing_over():
        engine, *others = train.initialize(**given)
    as_deepspeeds(engine)
    return engine, *others


def arguments_of(args: Any, kwargs: Any) -> dict[str, Any]:
    return dict(_SIGNATURE.bind(*args, **kwargs).arguments)


def _editable_config(given: dict[str, Any]) -> dict[str, Any] | None:
    """Puts a copy of the config in its place among the arguments. None if there is not just one."""
    sources = [given.get("config"), given.get("config_params"), getattr(given.get("args"), "deepspeed_config", None)]
    if len(found := [source for source in sources if source is not None]) != 1:
        return None
    init_distributed(
        distributed_port=given.get("distributed_port", 29500), dist_init_required=given.get("dist_init_required")
    )
    with get_mesh().together("initialize"):
        given.update(args=None, config_params=None, config=read_config(found[0]))
    return given["config"]


def _add_tensor_size(given: dict[str, Any], size: int) -> None:
    config = _editable_config(given)
    if config is None or not isinstance(block := config.setdefault("tensor_parallel", {}), dict):
        return  # `initialize` says what is wrong
    if block.get("autotp_size") not in (None, 0, size):
        raise ConfigError(f"tp_model_init got {size} ranks, but 'autotp_size' is {block['autotp_size']}. Keep one.")
    block["autotp_size"] = size
    # Trainer counts every rank into the total, although a tensor-parallel group shares its batch.
    micro, steps = config.get("train_micro_batch_size_per_gpu"), config.get("gradient_accumulation_steps", 1)
    known = isinstance(micro, int) and isinstance(steps, int)
    if known and config.get("train_batch_size") == micro * steps * get_mesh().world_size:
        del config["train_batch_size"]
