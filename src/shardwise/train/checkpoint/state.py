"""An engine's state as a checkpoint sees it: its parts, and what this rank holds of each logical tensor."""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from shardwise.checkpoint.contents import Group, Key, RunState
from shardwise.checkpoint.folder import new_save_id
from shardwise.checkpoint.health import NOT_FINITE, Health
from shardwise.checkpoint.matching import logical_name
from shardwise.checkpoint.native.writer import Shard
from shardwise.config import Config
from shardwise.errors import CheckpointError, ShardwiseError, UsageError
from shardwise.export.origin import Origin
from shardwise.layout import TENSOR, Layout
from shardwise.materialize.model_tensors import model_tensors
from shardwise.train.loader import Loader
from shardwise.train.moq import MoQ
from shardwise.train.offload.swap import fetched
from shardwise.train.offload.tensor import Offloaded
from shardwise.train.optim.loss_scale import LossScaler
from shardwise.train.optim.update import _SCALAR_STATE, optimized_params
from shardwise.train.zero.params import ShardedParam
from shardwise.train.zero.state import Zero


class Counters(Protocol):
    global_steps: int
    global_samples: int
    skipped_steps: int
    micro_steps: int

    def train_batch_size(self) -> int: ...


@dataclass
class History:
    """What saves and loads must know of an engine's past."""

    configured: dict[str, Any] = field(default_factory=dict)  # the hyperparameters that it was made with
    origin: Origin = field(default_factory=Origin)
    run_ids: list[str] = field(default_factory=lambda: [new_save_id()])  # the last is the present one. Rank 0's count
    state_dicts: set[Path] = field(default_factory=set)  # the files of `save_16bit_model`
    skipped_in_a_row: int = 0
    loss: torch.Tensor | None = None  # under fp16, the last one that was scaled
    losses: deque[torch.Tensor] = field(default_factory=lambda: deque(maxlen=8))  # the last given to `backward`
    updated: set[ShardedParam] = field(default_factory=set)  # weights that training has moved, here or before a load
    resumed_from: tuple[Path, int] | None = None  # the last load's folder and `saved_at`, until a save there records it


class Parts(NamedTuple):
    """What an engine lends to a save or a load."""

    module: nn.Module
    zero: Zero
    counters: Counters
    scheduler: Any
    scaler: LossScaler | None
    loader: Loader | None
    settings: Config
    history: History
    accumulating: bool
    moq: MoQ | None = None


class Held(NamedTuple):
    """A weight or a persistent buffer, under all its logical names."""

    names: tuple[str, ...]
    tensor: torch.Tensor
    sharded: ShardedParam | None  # None for a buffer


def held_tensors(parts: Parts) -> list[Held]:
    held = []
    for place in model_tensors(parts.module):
        sharded = parts.zero.params.get(id(place.tensor))
        if place.is_parameter and sharded is None:
            raise UsageError(f"{place.names[0]} joined the model after initialize. Call initialize after adding it.")
        if place.saved_names:
            held.append(Held(tuple(dict.fromkeys(map(logical_name, place.saved_names))), place.tensor, sharded))
    return held


def buffer_layout(parts: Parts, buffer: torch.Tensor) -> Layout:
    mesh = parts.zero.mesh
    return Layout(tuple(buffer.shape), mesh.shape)


def modules_with_extra_state(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, each in module.named_modules():
        if type(each).get_extra_state is not nn.Module.get_extra_state:
            yield logical_name(name), each


def is_elementwise(sharded: ShardedParam, key: str, value: Any) -> bool:
    return isinstance(value, torch.Tensor) and tuple(value.shape) == sharded.kept_shape and key not in _SCALAR_STATE


def measure_health(zero: Zero, history: History) -> Health:
    """Collective."""
    extremes = [torch.zeros((), dtype=torch.float32, device=zero.mesh.device)]
    for sharded in zero.params.values():
        if sharded.trained and sharded.precise.numel():
            values = _sample(sharded.precise)
            extremes += torch.aminmax(torch.view_as_real(values) if values.is_complex() else values)
    largest = torch.stack(extremes).abs().max().item()
    only_overflow = history.loss is not None and bool(history.loss.isfinite())
    own = [largest if math.isfinite(largest) else NOT_FINITE, 0 if only_overflow else history.skipped_in_a_row]
    sizes, failures, losses = zip(*zero.mesh.share([*own, [loss.item() for loss in history.losses]]), strict=True)
    finite = [loss for each in losses for loss in each if math.isfinite(loss)]
    return Health(max(sizes), max(failures), statistics.fmean(finite) if finite else None)


def _sample(weight: torch.Tensor) -> torch.Tensor:
    """Of an offloaded weight only the start, or a save would read all twice. A diverging update moves every row."""
    try:
        return fetched(weight.view(-1)[: 1 << 16]) if isinstance(weight, Offloaded) else weight.detach()
    except ShardwiseError as error:
        raise CheckpointError(str(error)) from error


def capture(parts: Parts, exclude_frozen: bool) -> tuple[dict[Key, Shard], RunState]:
    """Views of the live tensors, and the rest of the state but for what is a rank's own."""
    zero, counters, mesh = parts.zero, parts.counters, parts.zero.mesh
    run = RunState(
        run_id=parts.history.run_ids[-1],
        configured=parts.history.configured,
        origin=parts.history.origin.name,
        unused=parts.history.origin.unused,
        global_steps=counters.global_steps,
        global_samples=counters.global_samples,
        skipped_steps=counters.skipped_steps,
        micro_steps=counters.micro_steps,
        batch_size=counters.train_batch_size(),
        configured_batch_size=parts.settings.train_batch_size,
        extra_state={name: module.get_extra_state() for name, module in modules_with_extra_state(parts.module)},
        loss_scale=None if parts.scaler is None else parts.scaler.state_dict(),
        data=None if parts.loader is None else _place_in_data(parts.loader),
        data_size=mesh.data_size,
        tensor_size=mesh.size(TENSOR),
        stage=zero.stage,
        precision=parts.settings.precision or "fp32",
    )
    shards, names = {}, {}
    for (name, *aliases), tensor, sharded in held_tensors(parts):
        run.ties |= dict.fromkeys(aliases, name)
        if sharded is None:
            shards[Key("buffer", name)] = Shard(buffer_layout(parts, tensor), tensor.detach())
            continue
        names[sharded] = name
        frozen = not (sharded.trained or sharded.param.requires_grad or sharded in parts.history.updated)
        if frozen:
            run.frozen.append(name)
        if frozen and exclude_frozen:
            run.excluded.append(name)
        else:
            shards[Key("weight", name)] = _own_shard(sharded, sharded.precise)
    if zero.optimizer is not None:
        shards |= _capture_optimizer(zero, zero.optimizer, names, run)
    if parts.scheduler is not None:
        run.scheduler_class = type(parts.scheduler).__name__
        if not hasattr(parts.scheduler, "state_dict"):
            raise CheckpointError(f"Cannot save the scheduler: give {run.scheduler_class} a state_dict method.")
        run.scheduler = parts.scheduler.state_dict()
    if parts.moq is not None:
        run.moq = parts.moq.state_dict()
    return shards, run


def _place_in_data(loader: Loader) -> dict[str, int]:
    return loader.state_dict() | {"samples": len(loader.dataset), "seed": int(loader.seed)}


def _capture_optimizer(
    zero: Zero, optimizer: torch.optim.Optimizer, names: dict[ShardedParam, str], run: RunState
) -> dict[Key, Shard]:
    shards, excluded = {}, set(run.excluded)
    run.optimizer = type(optimizer).__name__
    run.common_state = _common_state(zero, optimizer)
    members = {sharded for _, sharded in optimized_params(optimizer, zero.params)}
    for sharded, name in names.items():  # in the model's order: groups made from a set differ in theirs by rank
        if sharded not in members or name in excluded:
            continue
        for key, value in optimizer.state.get(sharded.param, {}).items():
            if is_elementwise(sharded, key, value):
                shards[Key("state", name, key)] = _own_shard(sharded, value)
            elif _hides_shards(sharded, value):
                raise CheckpointError(
                    f"Cannot save the optimizer's {key!r} for {name}, which holds tensors of another shape than the "
                    "weight's shard. Keep such state as one tensor a key, or "
                    "use ZeRO stage 0 without tensor parallelism."
                )
            else:
                run.scalars.setdefault(name, {})[key] = value
    for group in optimizer.param_groups:
        options = {key: value for key, value in group.items() if key not in ("params", "param_names")}
        run.groups.append(Group([names[zero.params[id(param)]] for param in group["params"]], options))
    return shards


def _common_state(zero: Zero, optimizer: torch.optim.Optimizer) -> dict[Any, Any]:
    name = type(optimizer).__name__
    common = {key: value for key, value in optimizer.state.items() if id(key) not in zero.params}
    if any(isinstance(key, torch.Tensor) and value for key, value in common.items()):
        raise CheckpointError(
            f"Cannot save {name}, which has state for a tensor that is no parameter of the model. Keep that in the "
            "state of the parameter that it belongs to."
        )
    overridden = type(optimizer).state_dict is not torch.optim.Optimizer.state_dict
    if overridden and (extra := optimizer.state_dict().keys() - {"state", "param_groups"}):
        raise CheckpointError(
            f"Cannot save {', '.join(sorted(map(repr, extra)))} of {name}.state_dict(). Keep that in the optimizer's "
            "`state` or `param_groups`."
        )
    return {key: value for key, value in common.items() if not isinstance(key, torch.Tensor)}


def _hides_shards(sharded: ShardedParam, value: Any) -> bool:
    """Whether state that only rank 0 would save may differ from rank to rank."""
    if sharded.layout.cut is None and (not sharded.layout.sharded or sharded.groups.summed_over == 1):
        return False
    if isinstance(value, list | tuple | dict):
        return any(_hides_shards(sharded, item) for item in (value.values() if isinstance(value, dict) else value))
    return isinstance(value, torch.Tensor) and value.numel() > 1


def _own_shard(sharded: ShardedParam, kept: torch.Tensor) -> Shard:
    """At stage 0 too each rank writes only its share of the rows."""
    if sharded.layout.sharded and sharded.shape:  # the usual case, which needs no views
        return Shard(sharded.layout, kept.detach())
    layout = sharded.by_rows
    return Shard(layout, sharded.own_of(kept.detach().reshape(-1)).view(layout.shard_shape(sharded.rank)))
