"""Fine-tune a causal language model on its data."""

import math
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR

from shardwise.checkpoint.claim import claim
from shardwise.comm import get_mesh
from shardwise.config import Config
from shardwise.data.tokenfile import TokenFile
from shardwise.errors import ConfigError, DataError
from shardwise.launch.events import Note, Progress, Report
from shardwise.launch.stopping import Interrupted, stop_request
from shardwise.recipes.finetune.checkpoints import SaveSchedule, restore, tag_of
from shardwise.recipes.finetune.continuity import Record, Terms, check_continuation, is_read_anew
from shardwise.recipes.finetune.loop import Loop
from shardwise.recipes.finetune.objective import TrainedModel
from shardwise.recipes.finetune.output.card import model_card
from shardwise.recipes.finetune.output.lock import Hold, holding
from shardwise.recipes.finetune.output.metrics import MetricsLog, peak_memory
from shardwise.recipes.finetune.output.model_folder import ModelFolder
from shardwise.recipes.finetune.output.run_folder import Found, RunFolder, empty
from shardwise.recipes.finetune.settings import Saving, Settings
from shardwise.recipes.finetune.summary import settings_of
from shardwise.recipes.finetune.validation import Validation
from shardwise.recipes.language_model import keeping_random_state
from shardwise.recipes.lora import Lora
from shardwise.recipes.pretrained import Pretrained
from shardwise.train import Engine
from shardwise.train.optim.optimizers import build_optimizer
from shardwise.train.optim.schedules import build_scheduler
from shardwise.train.trackers import Trackers

_STOPPING = "Stopping: the run is saved after this step. A second signal ends it at once, unsaved."
_READ_ANEW = (
    "Warning: this release reads the data into other tokens than the one that began the run (see its changelog). The "
    "run goes on with the new ones, so this pass may repeat or miss some documents."
)
_NOT_VALIDATED = (
    "the run in {out} is finished, and was not validated on this --eval-data. Score it with `shardwise eval`, or raise "
    "--steps."
)


@dataclass(frozen=True)
class Finetune:
    """A checked request, ready for every rank to run."""

    model: Pretrained
    tokens: TokenFile
    settings: Settings
    folder: RunFolder
    terms: Terms
    saving: Saving | None
    lora: Lora | None = None
    validation: Validation | None = None
    trackers: tuple[str, ...] = ()

    @property
    def out(self) -> Path:
        return self.folder.path

    @property
    def summary(self) -> dict[str, Any]:
        return settings_of(self.terms, self.settings, self.tokens)

    @property
    def _is_adapter(self) -> bool:
        return bool(self.lora and self.saving and not self.lora.merge)

    def __call__(self, report: Report) -> dict[str, Any]:
        mesh, log, rows = get_mesh(), None, self.tokens.open()
        if len({tuple(each) for each in mesh.share([self.terms.tokens_digest, self.terms.eval_digest])}) > 1:
            with mesh.together("comparing the data"):
                raise DataError("The hosts have different data or tokenizers. Give each host the same files.")
        with ExitStack() as stack:
            hold, found = self._claim_folder(stack)  # rank 0's alone, as is the log
            resuming, exported = mesh.share(found and [found.record is not None, found.exported])[0]
            blank = resuming and self.lora is None  # an adapter's checkpoint lacks the base
            report(Progress("Loading the checkpoint" if blank else "Loading the model"))
            engine = self._build_engine(blank)
            record = self._resume(engine, report) if resuming else Record(self.terms)
            record.name = mesh.share(record.name)[0]
            model, start = self._language_model(engine, record, report), record.step
            with mesh.together("opening the metrics"):
                if hold and found:
                    hold.check()
                    log = self._open_log(found, record, report)
                    stack.push(lambda kind, *_, close=log.close: close(failed=kind is not None))  # type: ignore[misc]
            if start < self.terms.steps:
                place = self.folder.checkpoints
                saver = SaveSchedule(engine, place, self.saving, start, log, hold) if self.saving else None
                try:
                    with stop_request.deferred(_STOPPING) if saver else nullcontext():
                        Loop(engine, model, record, rows, self.validation, saver, log, hold, report).run()
                finally:
                    if log and hold and not hold.is_lost():
                        log.plot(record.evals, record.best)
            skipped = engine.skipped_steps
            # The time spent tells a step's weights from those of another attempt at it.
            kinds = {"merged": self.lora and self.lora.merge, "best": self.saving and self.saving.best}
            origin = [record.step, record.seconds, *(kind for kind, is_asked in kinds.items() if is_asked)]
            if self.saving and exported != origin:
                report(Progress("Saving the model"))
                self._export(engine, record, origin, hold, log)
        losses = [log.losses.get(step + 1, math.nan) for step in range(record.step)] if log else None
        result = {
            "losses": mesh.share(losses)[0],
            "eval_losses": record.evals,
            "best_step": record.best and record.best[0],
            "resumed_from": start if resuming else None,
            "tokens_per_second": record.tokens / record.seconds,
            "tokens": record.tokens,
            "steps": record.step,
            "skipped_steps": skipped,
            "model": str(self.out / "model") if self.saving else None,
            "model_step": record.best[0] if kinds["best"] and record.best else record.step,
            "adapter": self._is_adapter,
        }
        return result | {"peak_memory_bytes": max(mesh.share(peak_memory(engine.device)))}

    def _open_log(self, found: Found, record: Record, report: Report) -> MetricsLog:
        for folder in found.in_the_way:  # only now that the model is known to load
            report(Note(f"Removing what {folder} holds, as --overwrite asks."))
            empty(folder, only_checkpoints=bool(self.folder.elsewhere) and folder == self.folder.checkpoints)
        settings = self.summary | {"model": self.terms.model, "data": self.terms.data}
        log = MetricsLog(self.out, record.step, Trackers(self.trackers, self.out, record.name, settings, record.step))
        if (lost := record.step - len(log.losses)) > 0:
            report(Note(f"Warning: {self.out / 'metrics.jsonl'} has lost {lost:,} of the earlier steps."))
        return log

    def _claim_folder(self, stack: ExitStack) -> tuple[Hold | None, Found | None]:
        mesh, hold, found = get_mesh(), None, None
        with mesh.together("claiming the folder"):
            if mesh.rank == 0:
                hold = stack.enter_context(holding(self.out))
                found = self.folder.survey(self.terms)
                if self.folder.elsewhere:  # which the folder's lock does not cover
                    hold.check_claim = claim(self.folder.checkpoints)
                ModelFolder(self.out).clear_leftovers()
        trains = mesh.share(found and (found.record is None or found.record.step < self.terms.steps))[0]
        with mesh.together("trying the folder"):
            if trains and self.saving:  # every rank writes a part of a checkpoint, and its host has its own mounts
                self.folder.check_writable(writes_model=mesh.rank == 0)
        return hold, found

    def _build_engine(self, blank: bool) -> Engine:
        steps, schedule = self.terms.steps, self.settings.schedule
        engine = self.model.engine(
            self.settings.config,
            blank,
            self.lora,
            seed=self.terms.seed,
            lr_scheduler=schedule and partial(LambdaLR, lr_lambda=lambda step: schedule.share(step, steps)),
        )
        engine.module.train()
        torch.manual_seed(self.terms.seed + engine.data_rank)  # other rows, other dropout
        return engine

    def _resume(self, engine: Engine, report: Report) -> Record:
        path, record = restore(engine, self.folder.checkpoints)
        changes = check_continuation(record, self.terms, self.out)
        if record.step == self.terms.steps:
            report(Note(f"The run has already done its {record.step:,} steps. To train further, raise --steps."))
        else:
            report(Note(f"Resuming from step {record.step:,}, in {path}"))
            if changes:
                report(Note(f"From step {record.step + 1:,} on, this command changes {'; '.join(changes)}."))
            if is_read_anew(record.terms, self.terms):
                report(Note(_READ_ANEW))
        if self.validation and record.terms.eval_digest != self.terms.eval_digest:
            if record.step == self.terms.steps:
                with engine.zero.mesh.together("resuming"):
                    raise ConfigError(_NOT_VALIDATED.format(out=self.out))
            if record.evals:
                report(Note("The validation data is other than it was, so the best step is sought anew."))
            record.evals, record.best = [], None
        record.terms = replace(self.terms, eval_digest=self.terms.eval_digest or record.terms.eval_digest)
        return record

    def _language_model(self, engine: Engine, record: Record, report: Report) -> TrainedModel:
        # The probes must leave the random state as the seed, or the checkpoint, has set it.
        with keeping_random_state(engine.device):
            model = TrainedModel(engine.module, engine, engine.device, self.tokens.seq_len)
        model.packs = record.packs = record.packs if record.step else model.packs
        if not model.packs:
            report(Note("This architecture cannot keep packed documents apart, so each runs in a row of its own."))
        return model

    def _export(self, engine: Engine, record: Record, origin: Any, hold: Hold | None, log: MetricsLog | None) -> None:
        mesh, folder, step = engine.zero.mesh, ModelFolder(self.out), record.step
        if "best" in origin and record.best and record.best[0] != step:
            step = record.best[0]
            engine.load_checkpoint(self.folder.checkpoints, tag_of(step), load_module_only=True)
        try:
            with mesh.together("saving the model"):
                if hold:
                    hold.check()
            engine.export(mesh.share(str(folder.staging.absolute()))[0], merge="merged" in origin)
            with mesh.together("saving the model"):
                if hold and log:
                    self.model.write_companions(folder.staging, self.lora)
                    card = model_card(self.model.source, record, self.summary, log.losses, step, self._is_adapter)
                    folder.add_card(card)
                    folder.publish(origin, hold.check)
        except Interrupted as stop:
            advice = " after the last step, which is saved. Run the same command again to write the model."
            raise Interrupted(stop.number, advice) from None
        finally:
            folder.clear_staging()


def check_optimizer(config: Config) -> None:
    """Build the config's optimizer and scheduler for one number, so that their faults show before any rank starts."""
    if config.optimizer:
        optimizer = build_optimizer(config.optimizer, [torch.zeros(1, 1, requires_grad=True)])
        if config.scheduler:
            build_scheduler(config.scheduler, optimizer)
