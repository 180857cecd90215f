"""The model in a checkpoint: its weights, its persistent buffers and its modules' extra state."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import nn

from shardwise.checkpoint.contents import Checkpoint, Key, RunState
from shardwise.checkpoint.matching import logical_name, match_tensors
from shardwise.checkpoint.native.writer import Shard
from shardwise.errors import CheckpointError, UsageError
from shardwise.layout import Layout
from shardwise.materialize.model_tensors import model_tensors
from shardwise.materialize.report import listing
from shardwise.storage import TensorSpec
from shardwise.train.offload.swap import editing
from shardwise.train.zero.params import ShardedParam
from shardwise.train.zero.pinning import gathered
from shardwise.train.zero.state import Zero


class _Held(NamedTuple):
    """A weight or a persistent buffer, under all its logical names."""

    names: tuple[str, ...]
    tensor: torch.Tensor
    sharded: ShardedParam | None  # None for a buffer


def _held_tensors(module: nn.Module, zero: Zero) -> list[_Held]:
    held = []
    for place in model_tensors(module):
        sharded = zero.params.get(id(place.tensor))
        if place.is_parameter and sharded is None:
            raise UsageError(f"{place.names[0]} joined the model after initialize. Call initialize after adding it.")
        if place.saved_names:
            held.append(_Held(tuple(dict.fromkeys(map(logical_name, place.saved_names))), place.tensor, sharded))
    return held


def _modules_with_extra_state(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, each in module.named_modules():
        if type(each).get_extra_state is not nn.Module.get_extra_state:
            yield logical_name(name), each


def capture_model(
    module: nn.Module, zero: Zero, updated: Collection[ShardedParam], exclude_frozen: bool, run: RunState
) -> tuple[dict[Key, Shard], dict[ShardedParam, str]]:
    """Views of the live tensors, and each weight's name in the checkpoint. The rest is noted in `run`."""
    run.extra_state = {name: each.get_extra_state() for name, each in _modules_with_extra_state(module)}
    shards, names = {}, {}
    for (name, *aliases), tensor, sharded in _held_tensors(module, zero):
        run.ties |= dict.fromkeys(aliases, name)
        if sharded is None:
            shards[Key("buffer", name)] = Shard(Layout(tuple(tensor.shape), zero.mesh.shape), tensor.detach())
            continue
        names[sharded] = name
        frozen = not (sharded.trained or sharded.param.requires_grad or sharded in updated)
        if frozen:
            run.frozen.append(name)
        if frozen and exclude_frozen:
            run.excluded.append(name)
        else:
            shards[Key("weight", name)] = own_shard(sharded, sharded.precise)
    return shards, names


def own_shard(sharded: ShardedParam, kept: torch.Tensor) -> Shard:
    """At stage 0 too each rank writes only its share of the rows."""
    if sharded.layout.sharded and sharded.shape:  # the usual case, which needs no views
        return Shard(sharded.layout, kept.detach())
    layout = sharded.by_rows
    return Shard(layout, sharded.own_of(kept.detach().reshape(-1)).view(layout.shard_shape(sharded.rank)))


class ModelLoad:
    """Constructing it and `stage` read every byte that this rank needs, and change nothing.

    What has no idle memory to wait in (frozen weights, moments that exist already) is read twice, not held twice.
    """

    def __init__(
        self,
        module: nn.Module,
        zero: Zero,
        updated: Collection[ShardedParam],
        checkpoint: Checkpoint,
        strict: bool,
        custom_load_fn: Callable[..., Any] | None,
        notes: list[str],
    ) -> None:
        self._module, self._zero, self._checkpoint, self._custom_load_fn = module, zero, checkpoint, custom_load_fn
        held = _held_tensors(module, zero)
        match = match_tensors(checkpoint, {each.names: _spec(each) for each in held})
        self.same_model = not match.differences() or custom_load_fn is not None
        if custom_load_fn is None:
            match.require(checkpoint, strict)
            if match.differences():
                notes.append(f"Loaded only what the model and {checkpoint.path} both have. {match.differences()}")
            excluded = set(match.excluded)
            if moved := [each.names[0] for each in held if each.names[0] in excluded and each.sharded in updated]:
                notes.append(_tell_of_excluded(checkpoint, moved, strict))
        else:
            self._whole = {key.name: checkpoint.read(key) for key in checkpoint.tensors if key.kind != "state"}
            self._whole |= {
                alias: self._whole[name] for alias, name in checkpoint.run.ties.items() if name in self._whole
            }
        keys = [(each, match.keys[each.names[0]]) for each in held if each.names[0] in match.keys]
        self.keys = {each.sharded: key for each, key in keys if each.sharded is not None}
        self._buffer_keys = [(each.tensor, key) for each, key in keys if each.sharded is None]

    def stage(self, own_buffers: Mapping[str, torch.Tensor]) -> None:
        """`own_buffers` are those that the saved rank had apart from rank 0's."""
        self._buffers = []
        for buffer, key in self._buffer_keys:
            own, shape = own_buffers.get(key.name), tuple(buffer.shape)
            fits = own is not None and own.shape == shape
            self._buffers.append((buffer, own_buffers[key.name] if fits else self._checkpoint.read(key, shape)))
        idle = not self._zero.gradients.pending
        self._staged = {sharded for sharded in self.keys if idle and sharded.trained}
        for sharded, key in self.keys.items():
            self.read(sharded, key, sharded.grad if sharded in self._staged else torch.empty_like(sharded.precise))

    def read(self, sharded: ShardedParam, key: Key, kept: torch.Tensor) -> None:
        layout = sharded.layout
        self._zero.offloader.limit_heap()
        with editing(kept, reads=False) as plain:
            if layout.cut is not None and layout.cut.pad_to is not None:
                plain.zero_()
            shard = plain.view(layout.shard_shape(sharded.rank))
            self._checkpoint.read_into(key, layout.pieces(sharded.rank), shard, layout.shape)

    def restore_extra_state(self, undo: ExitStack) -> None:
        saved = self._checkpoint.run.extra_state
        for name, module in _modules_with_extra_state(self._module):
            if name in saved:
                undo.callback(module.set_extra_state, module.get_extra_state())
                module.set_extra_state(saved[name])

    def commit(self) -> None:
        """Collective."""
        if self._custom_load_fn is not None:
            self._call_custom(self._custom_load_fn)
            return
        with self._zero.changing(list(self.keys)):
            for sharded, key in self.keys.items():
                if sharded in self._staged:
                    sharded.precise.copy_(sharded.grad)
                else:
                    self.read(sharded, key, sharded.precise)
                sharded.working.copy_(sharded.precise)
            for buffer, values in self._buffers:
                buffer.copy_(values)

    def _call_custom(self, function: Callable[..., Any]) -> None:
        """It writes whole weights in the compute dtype. Where those are the saved ones, the masters get all bits."""
        zero = self._zero
        with gathered(zero, list(zero.params.values()), 0), zero.mesh.together("custom_load_fn"), torch.no_grad():
            function(src=self._whole, dst=self._module)
        narrow = [sharded for sharded in self.keys if sharded.trained and sharded.needs_separate_master]
        with zero.changing(narrow):
            for sharded in narrow:
                self.read(sharded, self.keys[sharded], sharded.grad)
                as_saved = sharded.grad.to(sharded.dtype) == sharded.working
                torch.where(as_saved, sharded.grad, sharded.precise, out=sharded.precise)


def _tell_of_excluded(checkpoint: Checkpoint, moved: list[str], strict: bool) -> str:
    path = checkpoint.path
    problem = f"{path} was saved without its frozen weights, and these have been trained since: {listing(moved)}."
    if strict:
        raise CheckpointError(
            f"{problem} Load it into a new engine that has the base weights, or pass load_module_strict=False to keep "
            "them as they are."
        )
    return f"{problem} They are left as they are."


def _spec(held: _Held) -> TensorSpec:
    if held.sharded is None:
        return TensorSpec(tuple(held.tensor.shape), held.tensor.dtype)
    return TensorSpec(held.sharded.layout.shape, held.sharded.dtype)
