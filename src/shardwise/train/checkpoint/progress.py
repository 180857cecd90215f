"""Where a run stood: its counters, batch size, loss scale, place in the data and random streams, on any mesh."""

from contextlib import ExitStack

from shardwise.checkpoint.contents import RankState, RunState
from shardwise.checkpoint.randomness import (
    capture_random,
    digest_random,
    equal_generators,
    restore_random,
    resume_random,
)
from shardwise.comm import Mesh
from shardwise.config.environment import is_elastic
from shardwise.errors import ConfigError
from shardwise.train.loader import Loader
from shardwise.train.optim.sharded import ShardedOptimizer


def capture_progress(optim: ShardedOptimizer, loader: Loader | None, run: RunState) -> None:
    run.global_steps, run.global_samples = optim.global_steps, optim.global_samples
    run.skipped_steps, run.micro_steps = optim.skipped_steps, optim.micro_steps
    run.batch_size, run.configured_batch_size = optim.accumulation.batch_size, optim.settings.train_batch_size
    if optim.scaler is not None:
        run.loss_scale = optim.scaler.state_dict()
    if loader is not None:
        run.data = loader.state_dict() | {"samples": len(loader.dataset), "seed": int(loader.seed)}


class ProgressLoad:
    """Constructing it reads the saved rank's state that this rank takes over, and changes nothing."""

    def __init__(
        self, optim: ShardedOptimizer, loader: Loader | None, mesh: Mesh, run: RunState, notes: list[str]
    ) -> None:
        self._optim, self._loader, self._mesh, self._run, self._notes = optim, loader, mesh, run, notes
        saved_partners = (run.tensor_size or 1) * (run.sequence_size or 1)
        self._saved_data_size = len(run.ranks) // saved_partners
        if self._saved_data_size != mesh.data_size:
            rank = 0
        else:  # each data rank goes on with its own samples, however many ranks share them
            rank = mesh.rank if saved_partners == mesh.partners.size else mesh.data_rank * saved_partners
        self.own = run.ranks[rank] if run.ranks else RankState()

    def restore(self, loss_scale: bool, undo: ExitStack) -> None:
        """Collective."""
        if loss_scale and (scaler := self._optim.scaler) is not None and self._run.loss_scale is not None:
            undo.callback(scaler.load_state_dict, scaler.state_dict())
            scaler.load_state_dict(self._run.loss_scale)
        self._batch_size = self._choose_batch_size()
        self._restore_data(undo)
        self._restore_random(undo)

    def commit(self) -> None:
        optim, run = self._optim, self._run
        optim.global_steps, optim.global_samples = run.global_steps, run.global_samples
        optim.skipped_steps, optim.micro_steps = run.skipped_steps, run.micro_steps or 0
        optim.accumulation.set_batch_size(self._batch_size or optim.accumulation.batch_size)

    def _restore_random(self, undo: ExitStack) -> None:
        mesh, saved, present = self._mesh, self.own.random, capture_random(self._mesh.device)
        if not saved:
            return
        if self._saved_data_size == mesh.data_size:
            kept = list(saved)
        elif self._saved_data_size > 1:
            kept = self._run.equal_random
        else:  # one rank cannot tell whether the script seeds its ranks alike, but these can
            kept = equal_generators(mesh.share(digest_random(present))[:: mesh.partners.size])
        undo.callback(restore_random, present, mesh.device)
        resume_random(saved, kept, mesh.device, mesh.data_rank, self._run.global_steps)

    def _restore_data(self, undo: ExitStack) -> None:
        loader, data = self._loader, self._run.data
        if loader is None or data is None:
            return
        samples = len(loader.dataset)
        if data.get("samples", samples) != samples:
            self._notes.append(
                f"The place in the data was not restored: there were {data['samples']} samples, now {samples}."
            )
            return
        undo.callback(loader.load_state_dict, loader.state_dict())
        undo.callback(setattr, loader, "seed", loader.seed)
        loader.load_state_dict(data)
        loader.seed = data.get("seed", loader.seed)

    def _choose_batch_size(self) -> int | None:
        """The one that the script had set, unless the config has been given another since.

        An elastic job also keeps its global batch where the config gives only a rank's share of it.
        """
        settings, saved, configured = self._optim.settings, self._run.batch_size, self._run.configured_batch_size
        share = settings.train_batch_size // self._mesh.data_size
        same_share = is_elastic() and configured == share * self._saved_data_size
        if saved is None or not (same_share or configured == settings.train_batch_size):
            return None
        if saved % (per_step := settings.micro_batch_size * self._mesh.data_size) == 0:
            return saved
        reason = f"it is no multiple of {per_step}, the micro-batch size times the data ranks."
        if same_share and settings.raw.get("train_batch_size") is None:
            raise ConfigError(
                f"This job cannot keep its global batch of {saved}: {reason} Choose a micro-batch size that fits, with "
                f"'train_batch_size' {saved}. To go on with another batch, set 'train_batch_size' to that."
            )
        self._notes.append(f"The saved run's batch size of {saved} was not restored: {reason}")
        return None
