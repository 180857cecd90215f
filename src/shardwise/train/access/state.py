"""`optimizer.state`: stand-ins of whole tensors to the script, and this rank's shards while the engine works on it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, optim

from shardwise.comm import Mesh
from shardwise.errors import ConfigError
from shardwise.kernels import wide_dtype
from shardwise.train.access.mirrors import Mirrors
from shardwise.train.access.sources import State
from shardwise.train.access.tensors import StandIn, Whole, link_of
from shardwise.train.elementwise import is_known
from shardwise.train.offload.residence import Residence
from shardwise.train.offload.updating import offload_state
from shardwise.train.slots import Slot
from shardwise.train.update import _SCALAR_STATE, optimized_slots


class ShownState:
    def __init__(
        self, optimizer: optim.Optimizer, slots: Mapping[int, Slot], mesh: Mesh, residence: Residence, mirrors: Mirrors
    ) -> None:
        self._optimizer, self._slots = optimizer, slots
        self._mesh, self._residence, self._mirrors = mesh, residence, mirrors
        self._shown: dict[tuple[Slot, str], tuple[StandIn, State]] = {}
        self._numbers: Counter[tuple[Slot, str]] = Counter()
        self._as_shards = False
        self._loading: dict[Tensor, dict[str, Any]] = {}
        self._hooks = [
            optimizer.register_load_state_dict_pre_hook(self._before_load),
            optimizer.register_load_state_dict_post_hook(self._after_load),
        ]
        # An optimizer may have been stepped before, and Adagrad fills its state as it is constructed.
        with self.as_shards(copying=True):
            pass

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()

    @contextmanager
    def as_shards(self, copying: bool = False) -> Iterator[None]:
        """What the script has put into the state is cut to shards first. Not collective."""
        if self._as_shards:
            yield
            return
        self._mirrors.keep_edits(source for _, source in self._shown.values())
        with torch.inference_mode(False), torch.no_grad():
            self._put_shards(copying)
        self._as_shards = True
        try:
            yield
        finally:
            self._as_shards = False
            self._put_stand_ins()

    def _entries(self) -> Iterator[tuple[Slot, dict[str, Any]]]:
        states = self._optimizer.state
        return ((slot, states[slot.param]) for slot in self._slots.values() if slot.param in states)

    def _put_shards(self, copying: bool) -> None:
        """Changes nothing if it raises."""
        kept: dict[tuple[Slot, str], tuple[StandIn, State]] = {}
        new: list[tuple[Slot, dict[str, Any], str, Tensor]] = []
        for slot, state in self._entries():
            for key, value in state.items():
                shown = self._shown.get((slot, key))
                if shown is not None and (value is shown[0] or _stands_for(value, shown[1])):
                    kept[slot, key] = shown
                elif _is_whole(self._optimizer, slot, key, value) and (copying or not _is_as_kept(slot, value)):
                    new.append((slot, state, key, self._shard_of(slot, value)))
        self._shown = kept
        for (slot, key), (_, source) in kept.items():
            self._optimizer.state[slot.param][key] = source.kept
        for slot, state, key, shard in new:
            state[key] = shard
            offload_state(self._residence, self._residence.state, slot, state)

    def _shard_of(self, slot: Slot, value: Tensor) -> Tensor:
        dtype, device = wide_dtype(value.dtype) if value.is_floating_point() else value.dtype, slot.working.device
        if value.is_meta:
            group = next(group for group, each in optimized_slots(self._optimizer, self._slots) if each is slot)
            return torch.full(slot.kept_shape, group.get("initial_accumulator_value", 0), dtype=dtype, device=device)
        whole = value.clone() if isinstance(value, Whole) else value.detach()
        return slot.kept_of(slot.whole_of(whole)).to(device, dtype, copy=True)

    def _put_stand_ins(self) -> None:
        earlier, self._shown = self._shown, {}
        for slot, state in self._entries():
            for key, value in state.items():
                if not _is_elementwise(slot, key, value, slot.kept_shape) or _is_as_kept(slot, value):
                    continue
                shown = earlier.get((slot, key))
                if shown is None or shown[1].dtype != value.dtype:
                    self._numbers[slot, key] += 1
                    source = State(slot, key, self._numbers[slot, key], value, self._mesh, self._residence)
                    self._mirrors.sources[source.key] = source
                    shown = StandIn.of(source, self._mirrors), source
                state[key], shown[1].kept, self._shown[slot, key] = shown[0], value, shown
        self._mirrors.outdate(source for _, source in self._shown.values())

    def _before_load(self, optimizer: optim.Optimizer, saved: dict[str, Any]) -> None:
        numbers = (number for group in saved["param_groups"] for number in group["params"])
        slots = (slot for _, slot in optimized_slots(optimizer, self._slots))
        self._loading = {}
        for number, slot in zip(numbers, slots, strict=False):  # torch says so if they differ
            state = saved["state"].get(number, {})
            self._loading[slot.param] = {
                key: each for key, each in state.items() if _is_whole(optimizer, slot, key, each)
            }

    def _after_load(self, optimizer: optim.Optimizer) -> None:
        """Torch has rounded the state to the dtype of the weights, which may be 16 bits."""
        while self._loading:
            param, wholes = self._loading.popitem()
            if wholes:
                optimizer.state[param].update(wholes)
        with self.as_shards(copying=True):
            pass


def check_state(optimizer: optim.Optimizer, slots: Mapping[int, Slot]) -> None:
    """Refuses state that is one rank's part of a tensor."""
    for _, slot in optimized_slots(optimizer, slots):
        for key, value in optimizer.state.get(slot.param, {}).items():
            _is_whole(optimizer, slot, key, value)


def _is_whole(optimizer: optim.Optimizer, slot: Slot, key: str, value: Any) -> bool:
    shape = slot.layout.shape
    if _is_elementwise(slot, key, value, shape):
        return True
    looks_cut = isinstance(value, Tensor) and value.dim() == len(shape) > 0 and key not in _SCALAR_STATE
    if looks_cut and (is_known(optimizer) or value.shape == slot.kept_shape):
        raise ConfigError(
            f"The optimizer's {key!r} for {slot.name} has the shape {tuple(value.shape)}, but the weight has {shape}. "
            "State must be whole, not one rank's rows. To resume, use engine.save_checkpoint and load_checkpoint."
        )
    return False


def _is_elementwise(slot: Slot, key: str, value: Any, shape: tuple[int, ...]) -> bool:
    is_count = key in _SCALAR_STATE and not (slot.layout.shape and isinstance(value, Tensor) and value.numel() > 1)
    return isinstance(value, Tensor) and not is_count and value.shape == shape


def _is_as_kept(slot: Slot, value: Tensor) -> bool:
    """Whether this tensor can be both the shard and what the script sees."""
    if slot.is_partitioned or not slot.layout.shape or isinstance(value, Whole) or value.is_meta:
        return False
    is_wide = not value.is_floating_point() or value.dtype == wide_dtype(value.dtype)
    return is_wide and value.device == slot.working.device


def _stands_for(value: Any, source: State) -> bool:
    return isinstance(value, StandIn) and link_of(value).find()[0] is source
