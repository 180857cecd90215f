"""An engine's saves and loads: their order, the save in the background, and how an outcome reaches all ranks."""

import gc
import logging
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from shardwise.checkpoint.contents import Checkpoint, DamageError, Key, RankState, RunState
from shardwise.checkpoint.folder import as_tag
from shardwise.checkpoint.native.publication import Publication
from shardwise.checkpoint.native.saving import Save
from shardwise.checkpoint.native.writer import (
    Shard,
    draft_manifest,
    encode_rank_state,
    encode_run,
    entries_of,
    own_boxes,
)
from shardwise.checkpoint.opening import nothing_to_resume, open_tag
from shardwise.checkpoint.ownership import check_replaceable
from shardwise.checkpoint.randomness import capture_random
from shardwise.comm import Mesh
from shardwise.errors import CheckpointError, ConfigError, UsageError
from shardwise.export.notes import ExportNotes
from shardwise.export.origin import Origin
from shardwise.layout import DATA, SEQUENCE, TENSOR
from shardwise.materialize import Source
from shardwise.storage.location import Location, as_location
from shardwise.storage.remote import RemotePath, StoreError
from shardwise.torch_internals import storage_address
from shardwise.train.checkpoint.agreement import agree_on_save, agreed_candidates, own_buffers
from shardwise.train.checkpoint.history import History, measure_health
from shardwise.train.checkpoint.hyperparameters import configured
from shardwise.train.checkpoint.model import ModelLoad, capture_model
from shardwise.train.checkpoint.optimizer import OptimizerLoad, capture_optimizer
from shardwise.train.checkpoint.progress import ProgressLoad, capture_progress
from shardwise.train.checkpoint.scheduler import capture_scheduler
from shardwise.train.checkpoint.snapshot import HostSnapshot
from shardwise.train.loader import Loader
from shardwise.train.moq import MoQ, resume_moq
from shardwise.train.offload.tensor import Offloaded
from shardwise.train.optim.packed_state import PackedMoment
from shardwise.train.optim.sharded import ShardedOptimizer
from shardwise.train.zero.state import Zero

logger = logging.getLogger("shardwise")
_in_flight: dict[Save, Mesh] = {}  # of all this process's engines, which may share a folder


class SaveOptions(NamedTuple):
    latest: bool
    exclude_frozen: bool
    asynchronous: bool
    keep_last: int | None
    overwrite: bool


class LoadOptions(NamedTuple):
    strict: bool
    optimizer: bool
    scheduler: bool
    module_only: bool
    custom_load_fn: Callable[..., Any] | None


class _Staged(NamedTuple):
    checkpoint: Checkpoint
    model: ModelLoad
    optimizer: OptimizerLoad | None
    progress: ProgressLoad
    notes: list[str]  # for the user, once the load has succeeded


class Checkpointer:
    """All methods are collective. An engine has at most one save in the background."""

    def __init__(self, zero: Zero, optim: ShardedOptimizer, moq: MoQ | None, source: Source) -> None:
        self._mesh, self._zero, self._optim, self._moq = zero.mesh, zero, optim, moq
        self._export_notes = ExportNotes(source.transforms)
        self.history = History(configured(zero.optimizer, optim.scheduler), Origin.of(source))
        self.loader: Loader | None = None  # whose place in the data is kept
        self.guard: Callable[[], None] | None = None  # raises on rank 0 if the folder is no longer this job's
        self.saves_at_any_time = False  # within an accumulation too, without its gradients
        self.spared: Collection[str] = ()  # tags that `keep_last` leaves, as they are on rank 0 when a save is called
        self._snapshot = HostSnapshot(zero.mesh)
        self._background: Save | None = None  # the last one, which may be over

    def save(self, module: nn.Module, folder: Any, tag: Any, client_state: Any, options: SaveOptions) -> None:
        latest, exclude_frozen, asynchronous, keep_last, overwrite = options
        mesh, zero = self._mesh, self._zero
        self.wait(folder)
        copied = threading.Event()
        with _without_collector(), mesh.together("save_checkpoint"), zero.state_as_shards():
            root = as_location(folder).absolute()  # the script may change its directory while the save runs
            tag = as_tag(f"global_step{self._optim.global_steps}" if tag is None else tag)
            zero.offloader.drain()
            self._check_save(client_state, keep_last)
            zero.keep_edits()
            shards, run = self._capture(module, exclude_frozen)
            entries, tensors = entries_of(shards), own_boxes(shards, mesh.rank)
            own = RankState(capture_random(mesh.device), None if client_state is None else _as_dict(client_state))
            save_id = agree_on_save(mesh, tag, bool(asynchronous), shards, run, own)
            own.buffers, health = own_buffers(mesh, shards), measure_health(zero, self.history)
            tensors |= encode_rank_state(mesh.rank, own)
            manifest, runs, remote = None, frozenset(self.history.run_ids), isinstance(root, RemotePath)
            check = None if overwrite else partial(check_replaceable, root / tag, runs, health)
            if mesh.rank == 0:
                if check is not None and not remote:
                    check()
                run.client_state, run.health = _as_dict(client_state), health._asdict()
                shapes = {key: sharded.plain_shape for key, sharded in zero.params.items()}
                self._export_notes.add_to(run, module, shapes)
                content, attachments = encode_run(run)
                tensors |= attachments
                sizes = {"data_size": mesh.size(*DATA, SEQUENCE), "tensor_size": mesh.size(TENSOR)}
                manifest = draft_manifest(
                    save_id, entries, content, rank_states=mesh.world_size, latest=bool(latest), **sizes
                )
                if latest and (resumed := self.history.resumed_from) and resumed[0] == root.resolve():
                    manifest.resumed_from = resumed[1]
            finish_copy = self._take_snapshot(tensors, copied) if asynchronous else None
        publication = Publication(root, tag, save_id)
        with mesh.together("save_checkpoint"):
            if mesh.rank == 0 and not remote:
                _begin(publication, self.guard)
        save = Save(publication, mesh.rank, mesh.peers, tensors, manifest, keep_last, runs, frozenset(self.spared))
        if remote:  # training waits for no request
            save.begin, save.confirm = partial(_begin, publication, self.guard, check), self.guard
        if finish_copy is not None:
            save.finish_copy = finish_copy
            save.start()
            for unit in zero.units:
                unit.copied = copied
            zero.offloader.hold_until(save.written)  # offloaded state is too large to copy
            self._background, _in_flight[save] = save, mesh
        else:
            save.run()
            self._settle(save)

    def load(self, module: nn.Module, folder: Any, tag: Any, options: LoadOptions) -> tuple[str, dict[str, Any]] | None:
        """The path and the `client_state`. With no tag, passes over damaged checkpoints until one is sound."""
        self.wait(folder)
        zero, custom = self._zero, options.custom_load_fn is not None
        rounding = nullcontext() if self._moq is None else self._moq.loading(in_floats=custom)
        with rounding, zero.state_as_shards(), self._mesh.together("load_checkpoint"):
            root = as_location(folder)
            zero.offloader.drain()
            if custom and any(sharded.layout.cut for sharded in zero.params.values()):
                raise ConfigError(
                    "custom_load_fn needs a whole model, and each rank has only a part. Load without tensor and "
                    "expert parallelism and save again, or write the weights with utils.safe_set_full_fp32_param."
                )
            return self._load_first_sound(module, root, tag, options)

    def wait(self, folder: Any = None) -> None:
        """For this engine's save in the background, and for any other engine's into `folder`."""
        for save, mesh in list(_in_flight.items()):
            if save is self._background or (mesh is self._mesh and _is_within(folder, save.publication)):
                self._settle(save)

    def poll(self) -> None:
        """Raises the failure of a save in the background, without waiting for one that is going well."""
        save = self._background
        if save is not None and save in _in_flight:
            reports = self._mesh.share([save.done, save.failure])
            if all(done for done, _ in reports) or any(failure for _, failure in reports):
                self._settle(save)

    def close(self) -> None:
        try:
            self.wait()
        finally:
            self._snapshot.release()

    def _check_save(self, client_state: Any, keep_last: Any) -> None:
        if client_state is not None and not isinstance(client_state, Mapping):
            raise ConfigError(f"client_state is a {type(client_state).__name__}. Give a dict.")
        if keep_last is not None and (type(keep_last) is not int or keep_last < 1):
            raise ConfigError(f"keep_last is {keep_last!r}. Give a whole number from 1 up, or None to keep all.")
        if (self._optim.accumulation.count or self._zero.gradients.pending) and not self.saves_at_any_time:
            raise UsageError(
                "Gradients are being accumulated, and a checkpoint would lose them. Save right after an update: "
                "after a step() before which is_gradient_accumulation_boundary() was true."
            )

    def _capture(self, module: nn.Module, exclude_frozen: bool) -> tuple[dict[Key, Shard], RunState]:
        """Views of the live tensors, and the rest of the state but for what is a rank's own."""
        zero, optim, history = self._zero, self._optim, self.history
        run = RunState(
            run_id=history.run_ids[-1],
            configured=history.configured,
            origin=history.origin.name,
            unused=history.origin.unused,
            data_size=self._mesh.data_size,
            tensor_size=self._mesh.size(TENSOR),
            sequence_size=self._mesh.size(SEQUENCE),
            expert_size=optim.settings.expert_size,
            stage=zero.stage,
            precision=optim.settings.precision or "fp32",
        )
        capture_progress(optim, self.loader, run)
        shards, names = capture_model(module, zero, history.updated, exclude_frozen, run)
        if zero.optimizer is not None:
            shards |= capture_optimizer(zero, zero.optimizer, names, run)
        if optim.scheduler is not None:
            capture_scheduler(optim.scheduler, run)
        if self._moq is not None:
            run.moq = self._moq.state_dict()
        return shards, run

    def _take_snapshot(
        self, tensors: Mapping[str, Tensor], copied: threading.Event
    ) -> Callable[[], dict[str, Tensor]] | None:
        """None if a host has no room for it, and the save must block."""
        if self._background is not None and not self._background.done:
            self._snapshot.release()  # a save that timed out may yet read it
        stored = {name: each.codes if isinstance(each, PackedMoment) else each for name, each in tensors.items()}
        at_hand = {name: tensors[name] for name, each in stored.items() if not isinstance(each, Offloaded)}
        out_of_reach = _private_storages(self._zero)
        private = {name for name in at_hand if storage_address(stored[name]) in out_of_reach}
        if self._snapshot.fits(at_hand, private):
            return self._snapshot.take(at_hand, private, copied)
        if self._mesh.rank == 0:
            logger.warning("A host has no room for a copy of the state, so this save is not in the background.")
        return None

    def _settle(self, save: Save) -> None:
        save.join()
        failure = next(filter(None, self._mesh.share(save.failure)), None)
        _in_flight.pop(save, None)
        save.dismiss()
        if failure is not None:
            raise CheckpointError(save.message(failure))
        if save.manifest is not None and save.manifest.resumed_from is not None:
            self.history.resumed_from = None

    def _load_first_sound(
        self, module: nn.Module, root: Location, tag: Any, options: LoadOptions
    ) -> tuple[str, dict[str, Any]] | None:
        mesh, passed_over = self._mesh, list[str]()
        for candidate in agreed_candidates(mesh, root, tag, str(options._replace(custom_load_fn=None))):
            with ExitStack() as stack:
                staged, damage = None, None
                try:
                    staged = self._stage(module, stack.enter_context(open_tag(root, candidate.tag)), options)
                except DamageError as error:
                    damage = str(error)
                damage = next(filter(None, mesh.share(damage)), None)
                if staged is not None and damage is None:
                    loaded = self._commit(staged, options)
                    if mesh.rank == 0 and (passed_over or candidate.remark):
                        reasons = " ".join([*passed_over, candidate.remark]).strip()
                        logger.warning("Resumed from %s, the newest sound checkpoint. %s", loaded[0], reasons)
                    return loaded
                passed_over.append(str(damage))
        if len(passed_over) > 1:
            raise CheckpointError(f"No checkpoint in {root} is sound. {' '.join(passed_over[:4])}")
        if passed_over:
            raise CheckpointError(passed_over[0])
        if mesh.rank == 0:
            logger.warning("Nothing was loaded. %s", nothing_to_resume(root))
        return None

    def _stage(self, module: nn.Module, checkpoint: Checkpoint, options: LoadOptions) -> _Staged:
        """Reads and checks all that this rank needs, and changes nothing."""
        zero, optim, history, notes = self._zero, self._optim, self.history, list[str]()
        model = ModelLoad(module, zero, history.updated, checkpoint, options.strict, options.custom_load_fn, notes)
        checkpoint.check_share(self._mesh.rank, self._mesh.world_size)
        optimizer = None
        if not options.module_only and zero.optimizer is not None:
            names = {sharded: key.name for sharded, key in model.keys.items()}
            wanted = options.optimizer, options.scheduler
            optimizer = OptimizerLoad(zero, optim.scheduler, history.configured, checkpoint, names, *wanted, notes)
        progress = ProgressLoad(optim, self.loader, self._mesh, checkpoint.run, notes)
        model.stage(progress.own.buffers)
        if optimizer is not None:
            optimizer.stage(model.read)
        return _Staged(checkpoint, model, optimizer, progress, notes)

    def _commit(self, staged: _Staged, options: LoadOptions) -> tuple[str, dict[str, Any]]:
        """What can still refuse its state goes first, and is undone if it does on any rank."""
        checkpoint, model, optimizer, progress, notes = staged
        with ExitStack() as undo:
            with self._mesh.together("load_checkpoint"):
                model.restore_extra_state(undo)
                notes += resume_moq(self._moq, checkpoint, options.module_only, undo)
                if optimizer is not None:
                    optimizer.restore_settings(undo)
                if not options.module_only:
                    progress.restore(options.optimizer, undo)
            undo.pop_all()
        self._optim.restart()
        if self._moq is not None:
            self._moq.forget_losses()
        try:
            if optimizer is not None:
                optimizer.commit(model.read)
            model.commit()
        except (DamageError, StoreError) as error:
            event = "changed" if isinstance(error, DamageError) else "went out of reach"
            mixed = f"{checkpoint.path} {event} while it was loading, so the state is mixed."
            raise CheckpointError(f"{mixed} {error}") from error
        self.history.note_load(checkpoint, model.keys, model.same_model, resumed=not options.module_only)
        if not options.module_only:
            progress.commit()
        self._mesh.barrier("load_checkpoint")
        for note in notes if self._mesh.rank == 0 else ():
            logger.warning("%s", note)
        own = progress.own.client_state
        return str(checkpoint.path), checkpoint.run.client_state if own is None else own


def _begin(publication: Publication, *checks: Callable[[], None] | None) -> None:
    publication.begin()
    try:
        for check in filter(None, checks):  # only now, since from here on a change of the folder fails the save anyway
            check()
    except Exception:
        publication.abandon()
        raise


@contextmanager
def _without_collector() -> Iterator[None]:
    """A save makes thousands of short-lived objects, and the full collection that they set off outlasts its copy."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _private_storages(zero: Zero) -> set[int]:
    """Those that only the engine writes: a script sees them through stand-ins, or not at all."""
    private, exposed = set[int](), set[int]()
    for sharded in zero.params.values():
        is_own = sharded.rounding is None and (zero.stage == 3 or (sharded.trained and sharded.needs_separate_master))
        (private if is_own else exposed).add(storage_address(sharded.precise))
        state = {} if zero.optimizer is None else zero.optimizer.state.get(sharded.param, {})
        for value in state.values():
            if isinstance(value, PackedMoment):
                private.add(storage_address(value.codes))
            elif isinstance(value, Tensor):
                is_shard = sharded.is_partitioned and value.shape == sharded.kept_shape
                (private if is_shard else exposed).add(storage_address(value))
    return private - exposed


def _as_dict(client_state: Any) -> dict[str, Any]:
    return client_state if isinstance(client_state, dict) else dict(client_state or {})


def _is_within(folder: Any, publication: Publication) -> bool:
    try:
        return as_location(folder).resolve() in (publication.root.resolve(), publication.folder.resolve())
    except ConfigError:
        return False
