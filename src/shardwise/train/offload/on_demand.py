"""`offload_states` and `reload_states`: frees the device for a while, as between the phases of RLHF."""

from collections.abc import Iterable
from typing import Any

import torch

from shardwise.config import did_you_mean
from shardwise.errors import ConfigError
from shardwise.train.offload.offloader import is_on_device, rebind
from shardwise.train.offload.stores import Store
from shardwise.train.offload.tensor import Offloaded
from shardwise.train.offload.updating import offload_state
from shardwise.train.zero.state import Zero

_KINDS = ("optim_states", "hp_params", "lp_params", "lp_grads", "contiguous_grad_buffer")


def offload_states(zero: Zero, include: Iterable[Any] | None, device: Any, pin_memory: bool) -> None:
    """Not collective. What the config has offloaded stays where it is."""
    kinds = set(_KINDS) if include is None else set(map(_name, [include] if isinstance(include, str) else include))
    if unknown := sorted(kinds.difference(_KINDS)):
        raise ConfigError(f"offload_states knows no {unknown[0]!r}. {did_you_mean(unknown[0], _KINDS)}")
    if _name(device) not in ("cpu", "none"):
        raise ConfigError(
            f"offload_states moves state to the 'cpu', not to {_name(device)!r}. For a disk, set offload_optimizer "
            "and offload_param in the config."
        )
    if _name(device) == "none" or not zero.offloader.is_apart:
        return
    offloader, states = zero.offloader, {} if zero.optimizer is None else zero.optimizer.state
    _settle(zero)
    store = offloader.on_demand = offloader.on_demand or Store(offloader.swapper, None, pin_memory)
    weights = store if "lp_params" in kinds and zero.stage3 is not None else None
    with zero.state_as_shards():
        for unit in zero.units:
            offloader.move_weights(unit, weights, store if "hp_params" in kinds else None)
            for sharded in unit.trained:
                if "optim_states" in kinds:
                    offload_state(offloader, store, sharded, states.get(sharded.param, {}))
                if kinds & {"lp_grads", "contiguous_grad_buffer"} and is_on_device(sharded.grad):
                    (sharded.grad,) = offloader.moved(store, [sharded.grad])
    offloader.drain()
    if zero.mesh.device.type == "cuda":
        torch.cuda.empty_cache()


def reload_states(zero: Zero) -> None:
    offloader, states = zero.offloader, {} if zero.optimizer is None else zero.optimizer.state

    def was_offloaded(value: Any) -> bool:
        return isinstance(value, Offloaded) and value.region.store is offloader.on_demand

    if offloader.on_demand is None:
        return
    _settle(zero)
    with torch.inference_mode(False), zero.state_as_shards():
        for sharded in zero.params.values():
            for name in ("working", "master", "unrounded", "grad"):
                if was_offloaded(tensor := getattr(sharded, name, None)):
                    rebind(sharded, name, tensor.clone())  # type: ignore[union-attr]
            state = states.get(sharded.param, {})
            state.update({key: value.clone() for key, value in state.items() if was_offloaded(value)})
    offloader.drain()
    offloader.on_demand = None


def _settle(zero: Zero) -> None:
    """No collective or read may be under way on a shard that is about to be replaced."""
    zero.gradients.wait()
    if zero.stage3 is not None:
        zero.stage3.end_pass()
        zero.stage3.cache.expire(spares=0)


def _name(choice: Any) -> str:
    """DeepSpeed passes members of an enumeration."""
    return str(getattr(choice, "value", choice))
