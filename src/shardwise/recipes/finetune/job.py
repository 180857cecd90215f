"""Fine-tune a causal language model on a data file."""

import math
import time
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR

from shardwise.comm import get_mesh
from shardwise.config import Config
from shardwise.data.batches import batch_rows
from shardwise.data.encoding import Marked
from shardwise.data.packing import TokenFile, count_targets
from shardwise.launch.events import Note, Progress, Report
from shardwise.launch.stopping import Interrupted, stop_request
from shardwise.recipes.finetune.checkpoints import SaveSchedule, restore
from shardwise.recipes.finetune.continuity import Record, Terms, check_continuation
from shardwise.recipes.finetune.divergence import DivergenceError, Trial
from shardwise.recipes.finetune.lock import Hold, holding
from shardwise.recipes.finetune.metrics import MetricsLog, peak_memory
from shardwise.recipes.finetune.model_folder import ModelFolder
from shardwise.recipes.finetune.objective import TrainedModel
from shardwise.recipes.finetune.run_folder import Found, RunFolder, empty
from shardwise.recipes.finetune.settings import Saving, Settings
from shardwise.recipes.language_model import keeping_random_state
from shardwise.recipes.lora import Lora
from shardwise.recipes.pretrained import Pretrained
from shardwise.train import Engine
from shardwise.train.optim.optimizers import build_optimizer
from shardwise.train.optim.schedules import build_scheduler
from shardwise.train.trackers import Trackers

_STOPPING = "Stopping: the run is saved after this step. A second signal ends it at once, unsaved."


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

    @property
    def out(self) -> Path:
        return self.folder.path

    def __call__(self, report: Report) -> dict[str, Any]:
        mesh, log, merge = get_mesh(), None, bool(self.lora and self.lora.merge)
        trackers = None
        with ExitStack() as stack:
            hold, found = self._claim_folder(stack)  # rank 0's alone, as is the log
            resuming, exported = mesh.share(found and [found.record is not None, found.exported])[0]
            blank = resuming and self.lora is None  # an adapter's checkpoint lacks the base
            report(Progress("Loading the checkpoint" if blank else "Loading the model"))
            engine = self._build_engine(blank)
            record = self._resume(engine, report) if resuming else Record(self.terms)
            model, start = self._language_model(engine, record, report), record.step
            with mesh.together("opening the metrics"):
                if hold and found:
                    hold.check()
                    for folder in found.in_the_way:  # only now that the model is known to load
                        report(Note(f"Removing what {folder} holds, as --overwrite asks."))
                        empty(folder)
                    log = stack.enter_context(closing(MetricsLog(self.out, start)))
                    trackers = stack.enter_context(closing(Trackers(["tensorboard"], self.out, "", {}, start)))
            if log and (lost := start - len(log.losses)) > 0:
                report(Note(f"Warning: {self.out / 'metrics.jsonl'} has lost {lost:,} of the earlier steps."))
            if start < self.terms.steps:
                with stop_request.deferred(_STOPPING) if self.saving else nullcontext():
                    self._train(engine, model, record, log, trackers, hold, report)
            # The time spent tells a step's weights from those of another attempt at it.
            origin = [record.step, record.seconds, *(["merged"] if merge else [])]
            if self.saving and exported != origin:
                report(Progress("Saving the model"))
                self._export(engine, origin, merge, hold)
        losses = [log.losses.get(step + 1, math.nan) for step in range(record.step)] if log else None
        result = {
            "losses": mesh.share(losses)[0],
            "resumed_from": start if resuming else None,
            "tokens_per_second": record.tokens / record.seconds,
            "tokens": record.tokens,
            "steps": record.step,
            "skipped_steps": engine.skipped_steps,
            "model": str(self.out / "model") if self.saving else None,
            "adapter": bool(self.lora and self.saving and not merge),
        }
        return result | {"peak_memory_bytes": max(mesh.share(peak_memory(engine.device)))}

    def _claim_folder(self, stack: ExitStack) -> tuple[Hold | None, Found | None]:
        mesh, hold, found = get_mesh(), None, None
        with mesh.together("claiming the folder"):
            if mesh.rank == 0:
                hold = stack.enter_context(holding(self.out))
                found = self.folder.survey(self.terms)
                ModelFolder(self.out).clear_leftovers()
        trains = mesh.share(found and (found.record is None or found.record.step < self.terms.steps))[0]
        with mesh.together("trying the folder"):
            if trains and self.saving:  # every rank writes a part of a checkpoint, and its host has its own mounts
                self.folder.check_writable(["", "checkpoints", "model"])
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
        path, record = restore(engine, self.out)
        changes = check_continuation(record, self.terms, self.out)
        if record.step == self.terms.steps:
            report(Note(f"The run has already done its {record.step:,} steps. To train further, raise --steps."))
        else:
            report(Note(f"Resuming from step {record.step:,}, in {path}"))
            if changes:
                report(Note(f"From step {record.step + 1:,} on, this command changes {'; '.join(changes)}."))
        record.terms = self.terms
        return record

    def _language_model(self, engine: Engine, record: Record, report: Report) -> TrainedModel:
        # The probes must leave the random state as the seed, or the checkpoint, has set it.
        with keeping_random_state(engine.device):
            model = TrainedModel(engine.module, engine, engine.device, self.tokens.seq_len)
        model.packs = record.packs = record.packs if record.step else model.packs
        if not model.packs:
            report(Note("This architecture cannot keep packed documents apart, so each runs in a row of its own."))
        return model

    def _train(
        self,
        engine: Engine,
        model: TrainedModel,
        record: Record,
        log: MetricsLog | None,
        trackers: Trackers | None,
        hold: Hold | None,
        report: Report,
    ) -> None:
        mesh, rows, steps, stop = engine.zero.mesh, self.tokens.open(), self.terms.steps, 0
        saver, saved = SaveSchedule(engine, self.out, self.saving, log, hold) if self.saving else None, record.step

        def batch_of(step: int) -> Marked:
            return rows[batch_rows(step, self.settings.batch_size, len(rows), self.terms.seed)]

        def diverged(fault: str) -> DivergenceError:
            engine.wait_for_checkpoint()
            kept = (
                f"The checkpoint of step {saved:,} stays, and any model in {self.out}" if saved else "Nothing was saved"
            )
            return DivergenceError(
                f"The run has diverged: after step {record.step:,}, {fault}. {kept}. Run it again with a lower --lr"
                f"{', or with --precision bf16' * engine.fp16_enabled()}."
            )

        trial = Trial(engine, model, batch_of(0))
        report(Progress("Training", record.step, steps))
        while record.step < steps and not stop:
            began, lr, batch = time.perf_counter(), engine.get_lr()[0], batch_of(record.step)
            own_loss = train_step(engine, model, batch)
            # The ranks' clocks differ and a signal may reach only one, so they decide from what all of them tell.
            due = saver is not None and saver.is_due(record.step + 1)
            own = [own_loss, peak_memory(engine.device), time.perf_counter() - began, stop_request.number, due]
            losses, *others = zip(*mesh.share([*own, bool(hold and hold.is_lost())]), strict=True)
            peak, took, stop, due, lost = map(max, others)
            with mesh.together("checking the lock") if lost else nullcontext():
                if lost and hold:
                    hold.check()
            count, loss = count_targets(batch), sum(losses) / len(losses)
            record.step, record.tokens, record.seconds = record.step + 1, record.tokens + count, record.seconds + took
            norm, loads = engine.get_global_grad_norm(), engine.expert_load().values()
            if log and trackers:
                values = {"loss": loss, "lr": lr, "grad_norm": None if norm is None else float(norm)}
                if busiest := [max(load) * len(load) / sum(load) for load in loads if any(load)]:
                    values["expert_load"] = max(busiest)
                speed = {"tokens": record.tokens, "tokens_per_second": count / took, "peak_memory_bytes": peak}
                values |= {**speed, "skipped_steps": engine.skipped_steps}
                log.write(record.step, values)
                trackers.log(record.step, {f"train/{name}": value for name, value in values.items()})
            report(Progress("Training", record.step, steps, loss, count / took, peak))
            # With sound weights, a skipped step is one bad batch or too high a loss scale. Bad ones it cannot mend.
            if not engine.was_step_applied() and (fault := trial.fault()):
                raise diverged(fault)
            if saver and due and record.step < steps and not stop:
                if fault := trial.fault():  # a spike may pass, and if it does not, the last step finds that
                    report(Note(f"Warning: step {record.step:,} is not saved, as {fault}."))
                    saver.restart_clock()
                else:
                    saver.save(record, asynchronous=True)
                    saved = record.step
        if fault := trial.fault():
            raise diverged(fault)
        if saver:
            report(Progress("Saving a checkpoint"))
            saver.save(record, asynchronous=False)
            stop = max(mesh.share(stop_request.number))
        if stop:
            stop_request.settled = True
            mesh.barrier("stopping")  # torchrun signals the other ranks as soon as one has left
            raise Interrupted(
                stop,
                f" after step {record.step:,} of {steps:,}, which is saved in {self.out / 'checkpoints'}. "
                "Run the same command again to go on.",
            )

    def _export(self, engine: Engine, origin: Any, merge: bool, hold: Hold | None) -> None:
        mesh, folder = engine.zero.mesh, ModelFolder(self.out)
        try:
            with mesh.together("saving the model"):
                if hold:
                    hold.check()
            engine.export(mesh.share(str(folder.staging.absolute()))[0], merge=merge)
            with mesh.together("saving the model"):
                if hold:
                    self.model.write_companions(folder.staging, self.lora)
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


def train_step(engine: Engine, model: TrainedModel, rows: Marked) -> float:
    """One update from the global batch `rows`. The ranks' results average to its mean loss."""
    mesh, turns = engine.zero.mesh, engine.gradient_accumulation_steps()
    total = torch.zeros((), device=engine.device)
    for loss in model.losses(
        rows, turns, mesh, lambda: engine.moq is not None and engine.moq.schedule.wants_curvature()
    ):
        total += loss.detach()
        engine.backward(loss)
        engine.step()
    return total.item() / turns
