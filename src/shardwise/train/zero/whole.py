"""Reading and writing logical tensors, whatever part of them a rank keeps. All of it is collective."""

from pathlib import Path

import torch

from shardwise.errors import ConfigError, UsageError
from shardwise.kernels import wide_dtype
from shardwise.storage.publishing import publishing
from shardwise.train.zero.params import ShardedParam
from shardwise.train.zero.state import Zero, owner_of


def locate(param: torch.Tensor) -> tuple[Zero, ShardedParam]:
    zero = owner_of(param)
    if zero is None:
        raise UsageError("This tensor is no parameter of an engine. Pass one of engine.module.parameters().")
    return zero, zero.params[id(param)]


def assemble(zero: Zero, sharded: ShardedParam, kept: torch.Tensor) -> torch.Tensor:
    """A new tensor, made of each rank's own rows of `kept`."""
    with torch.inference_mode(False):
        whole = kept.new_empty(sharded.shape)
    zero.all_gather([sharded], lambda sharded: sharded.gather_into(whole, kept.contiguous()))
    return whole


def assemble_logical(zero: Zero, sharded: ShardedParam, kept: torch.Tensor) -> torch.Tensor:
    with torch.inference_mode(False):
        return sharded.logical_of(assemble(zero, sharded, kept))


def read_weight(zero: Zero, sharded: ShardedParam) -> torch.Tensor:
    """In the most precise dtype in which it is kept, or in floats if it is packed."""
    zero.keep_edits([sharded])
    weight = assemble_logical(zero, sharded, sharded.precise)
    return weight if sharded.packing is None else sharded.packing.unpack(weight)


def write_weight(zero: Zero, sharded: ShardedParam, value: torch.Tensor) -> None:
    value = _checked_whole(zero, sharded, value)
    with zero.changing([sharded]):
        sharded.working.copy_(sharded.precise.copy_(sharded.kept_of(value)))


def read_grad(zero: Zero, sharded: ShardedParam) -> torch.Tensor | None:
    zero.shown.reconcile()
    zero.gradients.finish(f"reading the gradient of {sharded.name}")
    _, present = zero.gradients.survey([sharded])
    if not present:
        return None
    return assemble_logical(zero, sharded, sharded.grad).div_(zero.gradients.loss_scale)


def write_grad(zero: Zero, sharded: ShardedParam, value: torch.Tensor) -> None:
    if not sharded.trained:
        raise UsageError(f"{sharded.name} is frozen or not in the optimizer, so it has no gradient to set.")
    zero.shown.reconcile()
    zero.gradients.finish(f"setting the gradient of {sharded.name}")
    value = _checked_whole(zero, sharded, value)
    zero.gradients.overwrite(sharded, value.detach().to(wide_dtype(value.dtype)) * zero.gradients.loss_scale)
    zero.shown.add(sharded)


def read_state(zero: Zero, sharded: ShardedParam, key: str) -> torch.Tensor | None:
    with zero.state_as_shards():
        state = _state(zero, sharded, key)
    if state is None:
        return None
    return assemble_logical(zero, sharded, state) if _is_elementwise(sharded, state) else state.clone()


def write_state(zero: Zero, sharded: ShardedParam, key: str, value: torch.Tensor) -> None:
    with zero.state_as_shards():
        state = _state(zero, sharded, key)
    if state is None:
        raise UsageError(f"The optimizer has no state for {sharded.name} until a step has updated it. Step first.")
    if _is_elementwise(sharded, state):
        value = sharded.kept_of(_checked_whole(zero, sharded, value))
    sharded.unit.await_snapshot()
    state.copy_(value.detach())


def save_state_dict(model: torch.nn.Module, zero: Zero, path: Path, skip_frozen: bool) -> None:
    """Rank 0 collects the whole state dict on the host, and replaces `path` with it."""
    zero.keep_edits()
    state, wholes = {}, {}
    for name, value in model.state_dict(keep_vars=True).items():
        sharded = zero.params.get(id(value))
        if sharded is not None and skip_frozen and not value.requires_grad:
            continue
        if sharded is not None and sharded not in wholes:
            whole = assemble_logical(zero, sharded, sharded.working)
            wholes[sharded] = whole.cpu() if zero.mesh.rank == 0 else None
        state[name] = value if sharded is None else wholes[sharded]
    if zero.mesh.rank == 0:
        with publishing(path) as draft:
            torch.save(state, draft)


def _state(zero: Zero, sharded: ShardedParam, key: str) -> torch.Tensor | None:
    state = {} if zero.optimizer is None else zero.optimizer.state.get(sharded.param)
    if not state:
        return None
    if key not in state:
        raise ConfigError(f"The optimizer keeps no {key!r} for {sharded.name}. It keeps: {', '.join(state)}.")
    return None if state[key] is None else torch.as_tensor(state[key])


def _is_elementwise(sharded: ShardedParam, state: torch.Tensor) -> bool:
    return tuple(state.shape) == sharded.kept_shape


def _checked_whole(zero: Zero, sharded: ShardedParam, value: torch.Tensor) -> torch.Tensor:
    with zero.mesh.together(f"setting {sharded.name}"):
        if tuple(value.shape) != sharded.layout.shape:
            raise ConfigError(
                f"{sharded.name} has the shape {sharded.layout.shape}, but the value has {tuple(value.shape)}."
            )
    return sharded.whole_of(value)
