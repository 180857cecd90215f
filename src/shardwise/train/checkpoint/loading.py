"""Loading into an engine: all ranks read and check what they need, and only then does any state change."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch

from shardwise.checkpoint.contents import Checkpoint, DamageError, Key
from shardwise.checkpoint.folder import as_folder
from shardwise.checkpoint.health import Health
from shardwise.checkpoint.matching import match_tensors
from shardwise.checkpoint.opening import Candidate, candidates, nothing_to_resume, open_tag
from shardwise.checkpoint.ownership import run_of
from shardwise.comm import Mesh
from shardwise.errors import CheckpointError, ConfigError
from shardwise.export.origin import Origin
from shardwise.materialize.report import listing
from shardwise.storage import TensorSpec
from shardwise.train.checkpoint.optimizer import OptimizerLoad
from shardwise.train.checkpoint.progress import Place
from shardwise.train.checkpoint.state import Held, Parts, held_tensors, modules_with_extra_state
from shardwise.train.moq import resume_moq
from shardwise.train.offload.swap import editing
from shardwise.train.zero.params import ShardedParam
from shardwise.train.zero.pinning import gathered

logger = logging.getLogger("shardwise")


class LoadOptions(NamedTuple):
    strict: bool
    optimizer: bool
    scheduler: bool
    module_only: bool
    custom_load_fn: Callable[..., Any] | None


class Loaded(NamedTuple):
    path: str
    client_state: dict[str, Any]
    batch_size: int | None  # for the engine to set


def load(parts: Parts, folder: Any, tag: Any, options: LoadOptions) -> Loaded | None:
    """Collective. With no tag, passes over damaged checkpoints until one is sound on every rank."""
    mesh, passed_over = parts.zero.mesh, list[str]()
    with mesh.together("load_checkpoint"):
        root = as_folder(folder)
        parts.zero.offloader.drain()
        if options.custom_load_fn is not None and any(sharded.layout.cut for sharded in parts.zero.params.values()):
            raise ConfigError(
                "custom_load_fn needs a whole model, and a tensor-parallel rank has only a part. Load without tensor "
                "parallelism and save again, or write the weights with utils.safe_set_full_fp32_param."
            )
        for candidate in _agreed_candidates(mesh, root, tag, options):
            with ExitStack() as stack:
                loading, damage = None, None
                try:
                    loading = _Load(parts, stack.enter_context(open_tag(root, candidate.tag)), options)
                except DamageError as error:
                    damage = str(error)
                damage = next(filter(None, mesh.share(damage)), None)
                if loading is not None and damage is None:
                    loaded = loading.commit()
                    if mesh.rank == 0 and (passed_over or candidate.remark):
                        reasons = " ".join([*passed_over, candidate.remark]).strip()
                        logger.warning("Resumed from %s, the newest sound checkpoint. %s", loading.path, reasons)
                    return loaded
                passed_over.append(str(damage))
        if len(passed_over) > 1:
            raise CheckpointError(f"No checkpoint in {root} is sound. {' '.join(passed_over[:4])}")
        if passed_over:
            raise CheckpointError(passed_over[0])
        if mesh.rank == 0:
            logger.warning("Nothing was loaded. %s", nothing_to_resume(root))
    return None


def _agreed_candidates(mesh: Mesh, root: Path, tag: Any, options: LoadOptions) -> Iterator[Candidate]:
    """Rank 0 looks at the folder, so that all ranks try the same."""
    mesh.barrier(f"load_checkpoint with tag={tag}, {options._replace(custom_load_fn=None)}")
    found = candidates(root, tag)
    while (chosen := mesh.share(next(found, None) if mesh.rank == 0 else None)[0]) is not None:
        yield Candidate(*chosen)


class _Load:
    """Constructing it reads every byte that this rank needs, and changes nothing.

    What has no idle memory to wait in (frozen weights, moments that exist already) is read twice, not held twice.
    """

    def __init__(self, parts: Parts, checkpoint: Checkpoint, options: LoadOptions) -> None:
        self._parts, self._checkpoint, self._options = parts, checkpoint, options
        self._mesh, self._run, self.path = parts.zero.mesh, checkpoint.run, str(checkpoint.path)
        self._notes: list[str] = []
        held = held_tensors(parts)
        match = match_tensors(checkpoint, {each.names: _spec(each) for each in held})
        self._whole: dict[str, torch.Tensor] = {}
        self._same_model = not match.differences() or options.custom_load_fn is not None
        if options.custom_load_fn is None:
            match.require(checkpoint, options.strict)
            if match.differences():
                self._notes.append(f"Loaded only what the model and {self.path} both have. {match.differences()}")
            self._check_excluded(held, set(match.excluded))
        else:
            self._whole = {key.name: checkpoint.read(key) for key in checkpoint.tensors if key.kind != "state"}
            self._whole |= {alias: self._whole[name] for alias, name in self._run.ties.items() if name in self._whole}
        checkpoint.check_share(self._mesh.rank, self._mesh.world_size)
        keys = [(each, match.keys[each.names[0]]) for each in held if each.names[0] in match.keys]
        self._keys = {each.sharded: key for each, key in keys if each.sharded is not None}
        self._optimizer = None
        if not options.module_only and parts.zero.optimizer is not None:
            names = {sharded: key.name for sharded, key in self._keys.items()}
            self._optimizer = OptimizerLoad(parts, checkpoint, names, options.optimizer, options.scheduler, self._notes)

        self._place = Place(parts, self._run, self._notes)
        self._buffers = [
            (each.tensor, self._read_buffer(each.tensor, key)) for each, key in keys if each.sharded is None
        ]
        idle = not parts.zero.gradients.pending
        self._staged = {sharded for sharded in self._keys if idle and sharded.trained}
        for sharded, key in self._keys.items():
            self._read(sharded, key, sharded.grad if sharded in self._staged else torch.empty_like(sharded.precise))
        if self._optimizer is not None:
            self._optimizer.stage(self._read)

    def commit(self) -> Loaded:
        """Collective. What can still refuse its state goes first, and is undone if it does on any rank."""
        parts, run, options = self._parts, self._run, self._options
        with ExitStack() as undo:
            with self._mesh.together("load_checkpoint"):
                self._restore_objects(undo)
            undo.pop_all()
        parts.zero.gradients.clear()
        try:
            if self._optimizer is not None:
                self._optimizer.commit(self._read)
            if options.custom_load_fn is None:
                self._write_weights()
            else:
                self._call_custom(options.custom_load_fn)
        except DamageError as error:
            raise CheckpointError(
                f"{self.path} changed while it was loading, so the state is mixed. {error}"
            ) from error
        frozen = set(run.frozen)
        parts.history.updated -= self._keys.keys()
        parts.history.updated |= {sharded for sharded, key in self._keys.items() if key.name not in frozen}
        parts.history.skipped_in_a_row, parts.history.loss = Health.read(run.health).failed_updates, None
        parts.history.losses.clear()
        if self._same_model and parts.history.origin.name is None:
            parts.history.origin = Origin(run.origin, run.unused)
        batch_size = None
        if not options.module_only:
            if self._same_model:  # anything else only starts from the checkpoint, and is a run of its own
                parts.history.run_ids.append(run_of(self._checkpoint))
            saved_at, root = self._checkpoint.saved_at, self._checkpoint.path.resolve().parent
            parts.history.resumed_from = None if saved_at is None else (root, saved_at)
            counters, batch_size = parts.counters, self._batch_size
            counters.global_steps, counters.global_samples = run.global_steps, run.global_samples
            counters.skipped_steps, counters.micro_steps = run.skipped_steps, run.micro_steps or 0
        self._mesh.barrier("load_checkpoint")
        for note in self._notes if self._mesh.rank == 0 else ():
            logger.warning("%s", note)
        own = self._place.own.client_state
        return Loaded(self.path, run.client_state if own is None else own, batch_size)

    def _check_excluded(self, held: list[Held], excluded: set[str]) -> None:
        moved = [
            each.names[0] for each in held if each.names[0] in excluded and each.sharded in self._parts.history.updated
        ]
        if not moved:
            return
        problem = (
            f"{self.path} was saved without its frozen weights, and these have been trained since: {listing(moved)}."
        )
        if self._options.strict:
            raise CheckpointError(
                f"{problem} Load it into a new engine that has the base weights, or pass load_module_strict=False to "
                "keep them as they are."
            )
        self._notes.append(f"{problem} They are left as they are.")

    def _read(self, sharded: ShardedParam, key: Key, kept: torch.Tensor) -> None:
        layout = sharded.layout
        self._parts.zero.offloader.limit_heap()
        with editing(kept, reads=False) as plain:
            if layout.cut is not None and layout.cut.pad_to is not None:
                plain.zero_()
            shard = plain.view(layout.shard_shape(sharded.rank))
            self._checkpoint.read_into(key, layout.pieces(sharded.rank), shard, layout.shape)

    def _read_buffer(self, buffer: torch.Tensor, key: Key) -> torch.Tensor:
        own = self._place.own.buffers.get(key.name)
        shape = tuple(buffer.shape)
        return own if own is not None and own.shape == shape else self._checkpoint.read(key, shape)

    def _restore_objects(self, undo: ExitStack) -> None:
        parts, run = self._parts, self._run
        for name, module in modules_with_extra_state(parts.module):
            if name in run.extra_state:
                undo.callback(module.set_extra_state, module.get_extra_state())
                module.set_extra_state(run.extra_state[name])
        self._notes += resume_moq(parts.moq, self._checkpoint, self._options.module_only, undo)
        if self._options.module_only:
            return
        if self._optimizer is not None:
            self._optimizer.restore_settings(undo)
        if parts.scaler is not None and run.loss_scale is not None and self._options.optimizer:
            undo.callback(parts.scaler.load_state_dict, parts.scaler.state_dict())
            parts.scaler.load_state_dict(run.loss_scale)
        self._batch_size = self._place.batch_size()
        self._place.restore_data(undo)
        self._place.restore_random(undo)

    def _write_weights(self) -> None:
        with self._parts.zero.changing(list(self._keys)):
            for sharded, key in self._keys.items():
                if sharded in self._staged:
                    sharded.precise.copy_(sharded.grad)
                else:
                    self._read(sharded, key, sharded.precise)
                sharded.working.copy_(sharded.precise)
            for buffer, values in self._buffers:
                buffer.copy_(values)

    def _call_custom(self, function: Callable[..., Any]) -> None:
        """It writes whole weights in the compute dtype. Where those are the saved ones, the masters get all bits."""
        zero = self._parts.zero
        with (
            gathered(zero, list(zero.params.values()), 0),
            self._mesh.together("custom_load_fn"),
            torch.no_grad(),
        ):
            function(src=self._whole, dst=self._parts.module)
        narrow = [sharded for sharded in self._keys if sharded.trained and sharded.needs_separate_master]
        with zero.changing(narrow):
            for sharded in narrow:
                self._read(sharded, self._keys[sharded], sharded.grad)
                torch.where(
                    sharded.grad.to(sharded.dtype) == sharded.working,
                    sharded.grad,
                    sharded.precise,
                    out=sharded.precise,
                )


def _spec(held: Held) -> TensorSpec:
    if held.sharded is None:
        return TensorSpec(tuple(held.tensor.shape), held.tensor.dtype)
    return TensorSpec(held.sharded.layout.shape, held.sharded.dtype)
