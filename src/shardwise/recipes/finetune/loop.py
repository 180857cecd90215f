"""The steps of a run: each one's update, its record, and the validations and saves between them."""

import math
import time
from contextlib import nullcontext
from dataclasses import dataclass

import torch

from shardwise.data.batches import batch_rows
from shardwise.data.marks import Marked, count_targets
from shardwise.launch.events import Note, Progress, Report
from shardwise.launch.stopping import Interrupted, stop_request
from shardwise.recipes.finetune.checkpoints import SaveSchedule
from shardwise.recipes.finetune.continuity import Record
from shardwise.recipes.finetune.divergence import DivergenceError, Trial
from shardwise.recipes.finetune.objective import TrainedModel
from shardwise.recipes.finetune.output.lock import Hold
from shardwise.recipes.finetune.output.metrics import MetricsLog, peak_memory
from shardwise.recipes.finetune.validation import Validation
from shardwise.train import Engine


@dataclass
class Loop:
    """Collective. Only rank 0 has `log` and `hold`."""

    engine: Engine
    model: TrainedModel
    record: Record
    rows: Marked
    validation: Validation | None
    saver: SaveSchedule | None
    log: MetricsLog | None
    hold: Hold | None
    report: Report

    def run(self) -> None:
        engine, record, saver = self.engine, self.record, self.saver
        mesh, steps, stop = engine.zero.mesh, record.terms.steps, 0
        trial = Trial(engine, self.model, self._batch(0))
        self.report(Progress("Training", record.step, steps))
        if self.validation and not record.evals:  # what later ones are held against
            self._tell(loss := self._validate(self.validation))
            if self.log:
                self.log.track(record.step, {"eval_loss": loss})
        while record.step < steps and not stop:
            stop, due, loss = self._step()
            # With sound weights, a skipped step is one bad batch or too high a loss scale. Bad ones it cannot mend.
            if not engine.was_step_applied() and (fault := trial.fault()):
                raise self._diverged(fault)
            is_best = loss < (record.best[1] if record.best else math.inf)
            is_last = record.step == steps or bool(stop)
            if saver and (due or is_best) and not is_last and (fault := trial.fault()):
                # A spike may pass, and if it does not, the last step finds that.
                self.report(Note(f"Warning: step {record.step:,} is not saved, as {fault}."))
                saver.restart_clock()
                continue
            record.best = [record.step, loss] if is_best else record.best
            if saver and (due or is_best) and not is_last:
                saver.save(record, asynchronous=True)
        if fault := trial.fault():
            raise self._diverged(fault)
        if saver:
            self.report(Progress("Saving a checkpoint"))
            saver.save(record, asynchronous=False)
            stop = max(mesh.share(stop_request.number))
        if stop and saver:
            stop_request.settled = True
            mesh.barrier("stopping")  # torchrun signals the other ranks as soon as one has left
            raise Interrupted(
                stop,
                f" after step {record.step:,} of {steps:,}, which is saved in {saver.place}. "
                "Run the same command again to go on.",
            )

    def _step(self) -> tuple[int, bool, float]:
        """Returns any signal to stop, whether a save is due, and the validation loss: NaN unless that was due."""
        engine, record, hold, mesh = self.engine, self.record, self.hold, self.engine.zero.mesh
        began, lr, batch = time.perf_counter(), engine.get_lr()[0], self._batch(record.step)
        own_loss = train_step(engine, self.model, batch)
        # The ranks' clocks differ and a signal may reach only one, so they decide from what all of them tell.
        due = self.saver is not None and self.saver.is_due(record.step + 1)
        own = [own_loss, peak_memory(engine.device), time.perf_counter() - began, stop_request.number, due]
        losses, *others = zip(*mesh.share([*own, bool(hold and hold.is_lost())]), strict=True)
        peak, took, stop, due, lost = map(max, others)
        with mesh.together("checking the lock") if lost else nullcontext():
            if lost and hold:
                hold.check()
        count, loss, steps = count_targets(batch), sum(losses) / len(losses), record.terms.steps
        record.step, record.tokens, record.seconds = record.step + 1, record.tokens + count, record.seconds + took
        norm, loads = engine.get_global_grad_norm(), engine.expert_load().values()
        values = {"loss": loss, "lr": lr, "grad_norm": None if norm is None else float(norm)}
        if busiest := [max(load) * len(load) / sum(load) for load in loads if any(load)]:
            values["expert_load"] = max(busiest)
        values |= {"tokens": record.tokens, "tokens_per_second": count / took, "peak_memory_bytes": peak}
        values["skipped_steps"], held_out = engine.skipped_steps, math.nan
        if self.validation and (record.step % self.validation.every == 0 or record.step == steps):
            values["eval_loss"] = held_out = self._validate(self.validation)
        if self.log:
            self.log.write(record.step, values)
        self.report(Progress("Training", record.step, steps, loss, count / took, peak))
        if "eval_loss" in values:
            self._tell(held_out)
        return stop, due, held_out

    def _validate(self, validation: Validation) -> float:
        if math.isfinite(loss := validation.loss(self.engine, self.model)):
            self.record.evals.append([self.record.step, loss])
        return loss

    def _tell(self, loss: float) -> None:
        self.report(Note(f"  Validation loss after step {self.record.step:,}: {loss:.3f}"))

    def _batch(self, step: int) -> Marked:
        terms = self.record.terms
        return self.rows[batch_rows(step, terms.batch_size, len(self.rows), terms.seed)]

    def _diverged(self, fault: str) -> DivergenceError:
        self.engine.wait_for_checkpoint()
        saved = self.saver and self.saver.step
        kept = f"The checkpoint of step {saved:,} stays, and any model written so far" if saved else "Nothing was saved"
        return DivergenceError(
            f"The run has diverged: after step {self.record.step:,}, {fault}. {kept}. Run it again with a lower --lr"
            f"{', or with --precision bf16' * self.engine.fp16_enabled()}."
        )


def train_step(engine: Engine, model: TrainedModel, rows: Marked) -> float:
    """One update from the global batch `rows`. The ranks' results average to its mean loss."""
    mesh, turns = engine.zero.mesh, engine.gradient_accumulation_steps()
    total = torch.zeros((), device=engine.device)
    moq = engine.moq
    with_logits = moq is not None and moq.wants_logits()
    for loss in model.losses(
        rows, turns, mesh, lambda: moq is not None and moq.schedule.wants_curvature(), with_logits
    ):
        total += loss.detach()
        engine.backward(loss)
        engine.step()
    return total.item() / turns
