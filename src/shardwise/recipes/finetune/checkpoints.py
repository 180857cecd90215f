"""A run's `checkpoints/`: when to save, and going on from the newest."""

import copy
import time
import warnings

from shardwise.checkpoint.contents import DamageError
from shardwise.checkpoint.opening import candidates, open_tag
from shardwise.errors import CheckpointError, ConfigError, ShardwiseError
from shardwise.recipes.finetune.continuity import Record
from shardwise.recipes.finetune.output.lock import Hold
from shardwise.recipes.finetune.output.metrics import MetricsLog
from shardwise.recipes.finetune.settings import Saving
from shardwise.storage.location import Location
from shardwise.storage.remote import StoreError
from shardwise.train import Engine

SECONDS_BETWEEN_SAVES = 600.0


def tag_of(step: int) -> str:
    return f"global_step{step}"


class SaveSchedule:
    """Only rank 0 has `log` and `hold`."""

    def __init__(
        self, engine: Engine, place: Location, saving: Saving, step: int, log: MetricsLog | None, hold: Hold | None
    ) -> None:
        self._engine, self.place, self._saving, self._log, self._hold = engine, place, saving, log, hold
        self.step = step  # the last that was saved
        engine.checkpointer.guard = hold.check_all if hold else None
        self.restart_clock()

    def restart_clock(self) -> None:
        self._saved_at = time.monotonic()

    def is_due(self, step: int) -> bool:
        if self._saving.every:
            return step % self._saving.every == 0
        return time.monotonic() - self._saved_at >= SECONDS_BETWEEN_SAVES

    def save(self, record: Record, asynchronous: bool) -> None:
        with self._engine.zero.mesh.together("syncing the metrics"):
            if self._log and self._hold:
                self._hold.check()
                self._log.sync()
        self._engine.checkpointer.spared = [tag_of(record.best[0])] if record.best else []
        self._engine.save_checkpoint(
            self.place,
            tag_of(record.step),
            client_state=record.to_client_state(),
            exclude_frozen_parameters=bool(record.terms.lora),
            asynchronous=asynchronous,
            keep_last=self._saving.keep,
        )
        self.step = record.step
        self.restart_clock()


def newest_record(place: Location) -> Record | None:
    """Reads no tensors, so `restore` may yet find this checkpoint damaged and take an older one."""
    damage = None
    try:
        for candidate in candidates(place, None):
            try:
                with open_tag(place, candidate.tag) as checkpoint:
                    return Record.from_client_state(checkpoint.run.client_state, checkpoint.path)
            except DamageError as error:
                damage = damage or error
    except CheckpointError as error:
        raise _cannot_resume(place, error) from error
    if damage is not None:
        raise _cannot_resume(place, damage) from damage
    return None


def restore(engine: Engine, place: Location) -> tuple[str, Record]:
    """Loads the newest sound checkpoint into a new engine, which keeps its own optimizer options and schedule."""
    assert engine.optimizer is not None
    groups = engine.optimizer.param_groups
    options = [copy.deepcopy({key: value for key, value in group.items() if key != "params"}) for group in groups]
    try:
        path, client_state = engine.load_checkpoint(place, load_lr_scheduler_states=False)
    except CheckpointError as error:
        error_for_user = _cannot_resume(place, error)
        error_for_user.raised_on_all_ranks = True  # type: ignore[attr-defined]
        raise error_for_user from error
    if path is None or client_state is None:
        raise CheckpointError(f"The checkpoint in {place} was removed as the run began. Run again.")
    for group, own in zip(engine.optimizer.param_groups, options, strict=True):
        for key in group.keys() - own.keys() - {"params"}:
            del group[key]
        group.update(own)
    # Replayed and not loaded: the result is the same, unless the command has changed the rate or the schedule.
    if engine.lr_scheduler is not None:
        with warnings.catch_warnings(action="ignore"):  # torch warns that the optimizer has not stepped
            for _ in range(engine.global_steps - engine.skipped_steps):
                engine.lr_scheduler.step()
    return path, Record.from_client_state(client_state, path)


def _cannot_resume(place: Location, cause: CheckpointError) -> ShardwiseError:
    if isinstance(cause, StoreError):  # the checkpoints may be sound, and only out of reach
        return CheckpointError(f"cannot look for the run's checkpoints. {cause}")
    return ConfigError(
        f"cannot go on with the run in {place}. {cause} To start again, remove {place}, or choose another --out or "
        "--checkpoints."
    )
