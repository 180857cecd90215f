"""`optimizer.state`: stand-ins of whole tensors to the script, and this rank's shards while the engine works on it."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, optim

from shardwise.comm import Mesh
from shardwise.errors import ConfigError
from shardwise.kernels import wide_dtype
from shardwise.train.offload.offloader import Offloader
from shardwise.train.offload.updating import offload_state
from shardwise.train.optim.elementwise import is_known
from shardwise.train.optim.packed_state import PackedMoment
from shardwise.train.optim.update import SCALAR_STATE, optimized_params
from shardwise.train.zero.access.mirrors import Mirrors
from shardwise.train.zero.access.sources import StateSource
from shardwise.train.zero.access.tensors import StandIn, Whole, link_of
from shardwise.train.zero.params import ShardedParam


class ShownState:
    def __init__(
        self,
        optimizer: optim.Optimizer,
        params: Mapping[int, ShardedParam],
        mesh: Mesh,
        offloader: Offloader,
        mirrors: Mirrors,
    ) -> None:
        self._optimizer, self._params = optimizer, params
        self._mesh, self._offloader, self._mirrors = mesh, offloader, mirrors
        self._shown: dict[tuple[ShardedParam, str], tuple[StandIn, StateSource]] = {}
        self._numbers: Counter[tuple[ShardedParam, str]] = Counter()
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

    def _entries(self) -> Iterator[tuple[ShardedParam, dict[str, Any]]]:
        states = self._optimizer.state
        return ((sharded, states[sharded.param]) for sharded in self._params.values() if sharded.param in states)

    def _put_shards(self, copying: bool) -> None:
        """Changes nothing if it raises."""
        kept: dict[tuple[ShardedParam, str], tuple[StandIn, StateSource]] = {}
        new: list[tuple[ShardedParam, dict[str, Any], str, Tensor]] = []
        for sharded, state in self._entries():
            for key, value in state.items():
                shown = self._shown.get((sharded, key))
                if shown is not None and (value is shown[0] or _stands_for(value, shown[1])):
                    kept[sharded, key] = shown
                elif _is_whole(self._optimizer, sharded, key, value) and (copying or not _is_as_kept(sharded, value)):
                    new.append((sharded, state, key, self._shard_of(sharded, value)))
        self._shown = kept
        for (sharded, key), (_, source) in kept.items():
            self._optimizer.state[sharded.param][key] = source.kept
        for sharded, state, key, shard in new:
            state[key] = shard
            offload_state(self._offloader, self._offloader.state, sharded, state)

    def _shard_of(self, sharded: ShardedParam, value: Tensor) -> Tensor:
        dtype, device = wide_dtype(value.dtype) if value.is_floating_point() else value.dtype, sharded.working.device
        if value.is_meta:
            group = next(group for group, each in optimized_params(self._optimizer, self._params) if each is sharded)
            return torch.full(sharded.kept_shape, group.get("initial_accumulator_value", 0), dtype=dtype, device=device)
        whole = value.clone() if isinstance(value, Whole) else value.detach()
        return sharded.kept_of(sharded.whole_of(whole)).to(device, dtype, copy=True)

    def _put_stand_ins(self) -> None:
        earlier, self._shown = self._shown, {}
        for sharded, state in self._entries():
            for key, value in state.items():
                if not _is_elementwise(sharded, key, value, sharded.kept_shape) or _is_as_kept(sharded, value):
                    continue
                shown = earlier.get((sharded, key))
                if shown is None or shown[1].dtype != value.dtype:
                    self._numbers[sharded, key] += 1
                    source = StateSource(sharded, key, self._numbers[sharded, key], value, self._mesh, self._offloader)
                    self._mirrors.sources[source.key] = source
                    shown = StandIn.of(source, self._mirrors), source
                state[key], shown[1].kept, self._shown[sharded, key] = shown[0], value, shown
        self._mirrors.outdate(source for _, source in self._shown.values())

    def _before_load(self, optimizer: optim.Optimizer, saved: dict[str, Any]) -> None:
        numbers = (number for group in saved["param_groups"] for number in group["params"])
        params = (sharded for _, sharded in optimized_params(optimizer, self._params))
        self._loading = {}
        for number, sharded in zip(numbers, params, strict=False):  # torch says so if they differ
            state = saved["state"].get(number, {})
            self._loading[sharded.param] = {
                key: each for key, each in state.items() if _is_whole(optimizer, sharded, key, each)
            }

    def _after_load(self, optimizer: optim.Optimizer) -> None:
        """Torch has rounded the state to the dtype of the weights, which may be 16 bits."""
        while self._loading:
            param, wholes = self._loading.popitem()
            if wholes:
                optimizer.state[param].update(wholes)
        with self.as_shards(copying=True):
            pass


def check_state(optimizer: optim.Optimizer, params: Mapping[int, ShardedParam]) -> None:
    """Refuses state that is one rank's part of a tensor."""
    for _, sharded in optimized_params(optimizer, params):
        for key, value in optimizer.state.get(sharded.param, {}).items():
            _is_whole(optimizer, sharded, key, value)


def _is_whole(optimizer: optim.Optimizer, sharded: ShardedParam, key: str, value: Any) -> bool:
    shape = sharded.layout.shape
    if _is_elementwise(sharded, key, value, shape):
        return True
    looks_cut = isinstance(value, Tensor) and value.dim() == len(shape) > 0 and key not in SCALAR_STATE
    if looks_cut and (is_known(optimizer) or value.shape == sharded.kept_shape):
        raise ConfigError(
            f"The optimizer's {key!r} for {sharded.name} has the shape {tuple(value.shape)}, but the weight has "
            f"{shape}. State must be whole, not one rank's rows. To resume, use engine.save_checkpoint and "
            "load_checkpoint."
        )
    return False


def _is_elementwise(sharded: ShardedParam, key: str, value: Any, shape: tuple[int, ...]) -> bool:
    is_count = key in SCALAR_STATE and not (sharded.layout.shape and isinstance(value, Tensor) and value.numel() > 1)
    return isinstance(value, Tensor) and not is_count and value.shape == shape


def _is_as_kept(sharded: ShardedParam, value: Tensor) -> bool:
    """Whether this tensor can be both the shard and what the script sees."""
    if sharded.is_partitioned or not sharded.layout.shape or isinstance(value, Whole | PackedMoment) or value.is_meta:
        return False
    is_wide = not value.is_floating_point() or value.dtype == wide_dtype(value.dtype)
    return is_wide and value.device == sharded.working.device


def _stands_for(value: Any, source: StateSource) -> bool:
    return isinstance(value, StandIn) and link_of(value).find()[0] is source
