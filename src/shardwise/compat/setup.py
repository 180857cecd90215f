"""`initialize` with DeepSpeed's arguments, and with what `zero.Init` and `tp_model_init` have left on the model."""

import math
import os
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardwise import train
from shardwise.comm import get_mesh, init_distributed
from shardwise.compat.api import groups
from shardwise.compat.api.moe import MoE
from shardwise.compat.api.ulysses import SequenceGroups
from shardwise.compat.engine import DeepSpeedEngine, mark_parameters
from shardwise.config import ConfigSource, read_config
from shardwise.config.resolve import CutBatches
from shardwise.errors import ConfigError
from shardwise.materialize.precision import cast_dtypes
from shardwise.materialize.zero_init import handing_over
from shardwise.models import ModelSource
from shardwise.policy import Policy
from shardwise.train import Engine
from shardwise.train.loader import Loader

_ASKED_SIZE = "_shardwise_tensor_size"


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Optimizer | Callable[[Any], Optimizer] | None = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int = 29500,
    mpu: SequenceGroups | None = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    config: ConfigSource | None = None,
    mesh_param: tuple[int, int] | None = None,
    config_params: ConfigSource | None = None,
    *,
    weights: str | os.PathLike[str] | ModelSource | None = None,
    seed: int = 0,
    policy: Policy | None = None,
) -> tuple[Engine, Optimizer | None, Loader | None, Any]:
    """Shards `model` in place, and returns (engine, optimizer, loader, scheduler), with None for what is absent.

    The positional arguments are DeepSpeed's. `weights`, a hub id or a folder, is streamed into the shards. Without it,
    tensors on the meta device are initialized from `seed`, and real ones take rank 0's values.
    """
    init_distributed(distributed_port=distributed_port, dist_init_required=dist_init_required)
    with get_mesh().together("initialize"):
        if not isinstance(model, nn.Module) or isinstance(model, Engine):
            raise ConfigError(f"initialize needs model=, a torch.nn.Module, not {type(model).__name__}.")
        if mpu is not None and not isinstance(mpu, SequenceGroups):
            raise ConfigError(
                "An mpu is supported only if UlyssesSPAttentionHF made it. Leave it out, and set tensor_parallel or "
                "sequence_parallel_size in the config."
            )
        config = _one_config(args, config, config_params)
        if _ASKED_SIZE in vars(model):
            config = _with_tensor_size(read_config(config), vars(model)[_ASKED_SIZE])
        if sizes := _sizes_in_arguments(mpu, mesh_param):
            config = _with_sizes(read_config(config), sizes)
        if expert_size := math.gcd(*(each.ep_size for each in model.modules() if isinstance(each, MoE))):
            config = _with_expert_size(read_config(config), expert_size)
    cut: CutBatches = None if mpu is None else "in training" if mpu.disable_in_eval else "always"
    given = model, config, optimizer, model_parameters, training_data, lr_scheduler, collate_fn
    with handing_over():
        made = train.initialize(
            *given, weights=weights, seed=seed, policy=policy, engine_class=DeepSpeedEngine, batches_are_cut=cut
        )
    if mpu is not None:
        mpu.report_other_attention(model)
    groups.follow(made[0].zero.mesh.shape)
    mark_parameters(made[0])
    return made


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


def _one_config(args: Any, config: ConfigSource | None, config_params: ConfigSource | None) -> ConfigSource:
    sources = (config, config_params, getattr(args, "deepspeed_config", None))
    given = [source for source in sources if source is not None]
    if len(given) != 1:
        raise ConfigError(
            f"initialize got {len(given)} configs. Give one: as config=, config_params= or args.deepspeed_config."
        )
    return given[0]


def _sizes_in_arguments(mpu: SequenceGroups | None, mesh_param: Any) -> dict[str, int]:
    if mesh_param is None:
        return {} if mpu is None else {"sequence_parallel_size": mpu.get_sequence_parallel_world_size()}
    if mpu is not None or not isinstance(mesh_param, tuple | list) or len(mesh_param) != 2:
        raise ConfigError(f"mesh_param is {mesh_param!r}. Give (data size, sequence size), and no mpu beside it.")
    return dict(zip(("data_parallel_size", "sequence_parallel_size"), mesh_param, strict=True))


def _with_sizes(config: dict[str, Any], sizes: dict[str, int]) -> dict[str, Any]:
    for key, size in sizes.items():
        if config.get(key) not in (None, "auto", size):
            raise ConfigError(f"'{key}' is {config[key]}, but the arguments of initialize make it {size}. Keep one.")
    return config | sizes


def _with_expert_size(config: dict[str, Any], size: int) -> dict[str, Any]:
    """The result does not depend on it, so it shrinks to what divides the ranks."""
    size = math.gcd(size, get_mesh().world_size)
    return config if size == 1 else {"expert_parallel": {"enabled": True, "autoep_size": size}} | config


def _with_tensor_size(config: dict[str, Any], size: int) -> dict[str, Any]:
    if not isinstance(block := config.setdefault("tensor_parallel", {}), dict):
        return config  # whose reader says what is wrong
    if block.get("autotp_size") not in (None, 0, size):
        raise ConfigError(f"tp_model_init got {size} ranks, but 'autotp_size' is {block['autotp_size']}. Keep one.")
    block["autotp_size"] = size
    return without_batch_of_all_ranks(config)


def without_batch_of_all_ranks(config: dict[str, Any]) -> dict[str, Any]:
    """Trainer counts every rank into the global batch, although a tensor or sequence group shares its batch."""
    micro, steps = config.get("train_micro_batch_size_per_gpu"), config.get("gradient_accumulation_steps", 1)
    known = isinstance(micro, int) and isinstance(steps, int)
    if known and config.get("train_batch_size") == micro * steps * get_mesh().world_size:
        del config["train_batch_size"]
    return config
