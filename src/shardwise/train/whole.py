"""Reading and writing logical tensors, whatever part of them a rank keeps. All of it is collective."""

from __future__ import annotations

from pathlib import Path

import torch

from shardwise.errors import ConfigError, UsageError
from shardwise.kernels import wide_dtype
from shardwise.train.sharding import Sharding, owner_of
from shardwise.train.slots import Slot


def locate(param: torch.Tensor) -> tuple[Sharding, Slot]:
    sharding = owner_of(param)
    if sharding is None:
        raise UsageError("This tensor is no parameter of an engine. Pass one of engine.module.parameters().")
    return sharding, sharding.slots[id(param)]


def assemble(sharding: Sharding, slot: Slot, kept: torch.Tensor) -> torch.Tensor:
    """A new tensor, made of each rank's own rows of `kept`."""
    with torch.inference_mode(False):
        whole = kept.new_empty(slot.shape)
    sharding.all_gather([slot], lambda slot: slot.gather_into(whole, kept.contiguous()))
    return whole


def assemble_logical(sharding: Sharding, slot: Slot, kept: torch.Tensor) -> torch.Tensor:
    with torch.inference_mode(False):
        return slot.logical_of(assemble(sharding, slot, kept))


def read_weight(sharding: Sharding, slot: Slot) -> torch.Tensor:
    """In the most precise dtype in which it is kept, or in floats if it is packed."""
    sharding.keep_edits([slot])
    weight = assemble_logical(sharding, slot, slot.precise)
    return weight if slot.packing is None else slot.packing.unpack(weight)


def write_weight(sharding: Sharding, slot: Slot, value: torch.Tensor) -> None:
    value = _checked_whole(sharding, slot, value)
    with sharding.changing([slot]):
        slot.working.copy_(slot.precise.copy_(slot.kept_of(value)))


def read_grad(sharding: Sharding, slot: Slot) -> torch.Tensor | None:
    sharding.shown.reconcile()
    sharding.gradients.finish(f"reading the gradient of {slot.name}")
    _, present = sharding.gradients.survey([slot])
    if not present:
        return None
    return assemble_logical(sharding, slot, slot.grad).div_(sharding.gradients.loss_scale)


def write_grad(sharding: Sharding, slot: Slot, value: torch.Tensor) -> None:
    if not slot.trained:
        raise UsageError(f"{slot.name} is frozen or not in the optimizer, so it has no gradient to set.")
    sharding.shown.reconcile()
    sharding.gradients.finish(f"setting the gradient of {slot.name}")
    value = _checked_whole(sharding, slot, value)
    sharding.gradients.overwrite(slot, value.detach().to(wide_dtype(value.dtype)) * sharding.gradients.loss_scale)
    sharding.shown.add(slot)


def read_state(sharding: Sharding, slot: Slot, key: str) -> torch.Tensor | None:
    with sharding.state_as_shards():
        state = _state(sharding, slot, key)
    if state is None:
        return None
    return assemble_logical(sharding, slot, state) if _is_elementwise(slot, state) else state.clone()


def write_state(sharding: Sharding, slot: Slot, key: str, value: torch.Tensor) -> None:
    with sharding.state_as_shards():
        state = _state(sharding, slot, key)
    if state is None:
        raise UsageError(f"The optimizer has no state for {slot.name} until a step has updated it. Step first.")
    if _is_elementwise(slot, state):
        value = slot.kept_of(_checked_whole(sharding, slot, value))
    state.copy_(value.detach())


def save_state_dict(model: torch.nn.Module, sharding: Sharding, path: Path, skip_frozen: bool) -> None:
    """Rank 0 collects the whole state dict on the host, and replaces `path` with it."""
    sharding.keep_edits()
    state, wholes = {}, {}
    for name, value in model.state_dict(keep_vars=True).items():
        slot = sharding.slots.get(id(value))
        if slot is not None and skip_frozen and not value.requires_grad:
            continue
        if slot is not None and slot not in wholes:
            whole = assemble_logical(sharding, slot, slot.working)
            wholes[slot] = whole.cpu() if sharding.mesh.rank == 0 else None
        state[name] = value if slot is None else wholes[slot]
    if sharding.mesh.rank == 0:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f"{path.name}.partial")
        try:
            torch.save(state, partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def _state(sharding: Sharding, slot: Slot, key: str) -> torch.Tensor | None:
    state = {} if sharding.optimizer is None else sharding.optimizer.state.get(slot.param)
    if not state:
        return None
    if key not in state:
        raise ConfigError(f"The optimizer keeps no {key!r} for {slot.name}. It keeps: {', '.join(state)}.")
    return None if state[key] is None else torch.as_tensor(state[key])


def _is_elementwise(slot: Slot, state: torch.Tensor) -> bool:
    return tuple(state.shape) == slot.kept_shape


def _checked_whole(sharding: Sharding, slot: Slot, value: torch.Tensor) -> torch.Tensor:
    with sharding.mesh.together(f"setting {slot.name}"):
        if tuple(value.shape) != slot.layout.shape:
            raise ConfigError(f"{slot.name} has the shape {slot.layout.shape}, but the value has {tuple(value.shape)}.")
    return slot.whole_of(value)
