"""What `shardwise train` is asked for. The quick checks come first, and torch is imported only once they pass."""

import math
import os
from dataclasses import asdict, dataclass, field, replace
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING

from shardwise.errors import ConfigError
from shardwise.launch.events import Job, Note, Progress, Report
from shardwise.recipes.finetune.defaults import (
    DEFAULT_BATCH_SIZE,
    DEFAULT_SEQ_LEN,
    usual_batch_size,
    usual_eval_every,
    usual_lr,
)
from shardwise.recipes.finetune.output.lock import check_free
from shardwise.recipes.finetune.settings import Flags, Saving, Settings, resolve_settings
from shardwise.recipes.finetune.training_data import DataFlags, FoundData, TrainingData
from shardwise.recipes.lora import Lora
from shardwise.recipes.tokenizing import Sources

if TYPE_CHECKING:
    from shardwise.recipes.finetune.continuity import Terms
    from shardwise.recipes.pretrained import Pretrained


@dataclass(frozen=True)
class _Run:
    data: TrainingData
    lora: Lora | None
    settings: Settings
    terms: "Terms"


@dataclass(frozen=True)
class TrainRequest:
    model: str
    data: Sources
    out: Path
    flags: Flags
    steps: int | None = None
    seq_len: int | None = None
    seed: int = 0
    saving: Saving | None = field(default_factory=Saving)  # None: no checkpoints, and no model
    epochs: float | None = None  # in place of `steps`
    reading: DataFlags = field(default_factory=DataFlags)
    eval_every: int | None = None
    from_scratch: bool = False
    report_to: tuple[str, ...] = ("tensorboard",)

    def prepare(self, ranks: int, scratch: Path, report: Report) -> Job:
        self._check_flags()
        settings = resolve_settings(self.flags, ranks, self.seq_len or DEFAULT_SEQ_LEN, self.steps, saved_batch=None)
        _check_out(self.out)
        found = self.reading.find(self.data, report)
        report(Progress("Finding the model"))
        from shardwise.recipes.finetune.job import Finetune, check_optimizer
        from shardwise.recipes.finetune.output.run_folder import RunFolder
        from shardwise.recipes.finetune.summary import describe_run
        from shardwise.recipes.finetune.validation import Validation
        from shardwise.recipes.plan.advice import advise
        from shardwise.recipes.plan.hardware import this_machine
        from shardwise.recipes.pretrained import Pretrained
        from shardwise.train.trackers import check_trackers

        check_optimizer(settings.parsed)
        trackers, saving = check_trackers(self.report_to), self.saving or Saving()
        # Only to tell a mistake early: the job looks again once it holds the folder.
        inputs = (*found.paths, *(Path(each) for each in (self.flags.config, self.reading.chat.template) if each))
        folder = RunFolder(self.out, saving.overwrite, inputs, saving.place)
        saved = folder.survey().record
        model = Pretrained.find(self.model, merged=True, fresh=self.from_scratch)
        folder = replace(folder, inputs=(*inputs, *model.source.folders))
        run = self._settle(model, found, saved.terms if saved else None, ranks, scratch, report)
        if folder.survey(run.terms).record is None and saved:  # --overwrite removes that run, and its settings with it
            run = self._settle(model, found, None, ranks, scratch, report)
        data, settings, terms, validation = run.data, run.settings, run.terms, None
        if data.held_out:
            an_epoch, batches = -(-data.tokens.rows // terms.batch_size), data.held_out.rows / terms.batch_size
            validation = Validation(data.held_out, self.eval_every or usual_eval_every(terms.steps, an_epoch, batches))
        job = Finetune(data.model, data.tokens, settings, folder, terms, self.saving, run.lora, validation, trackers)
        warning = advise(self.model, data.model.config(), settings, terms.seq_len, run.lora, this_machine(ranks))
        lines = describe_run(job.summary, settings, run.lora, validation, ranks)
        for text in filter(None, [*settings.notes, data.describe(), *lines, warning]):
            report(Note(text))
        return job

    def _check_flags(self) -> None:
        if self.flags.lora.checked() and self.from_scratch:
            raise ConfigError("--from-scratch leaves no trained weights for an adapter to add to. Drop it, or LoRA.")
        if self.epochs is not None and (self.steps or not 0 < self.epochs < math.inf):
            raise ConfigError("--epochs must be a positive number, and takes the place of --steps. Give one of them.")
        if not self.reading.eval_data and (self.eval_every or (self.saving and self.saving.best)):
            flag = "--eval-every" if self.eval_every else "--best"
            raise ConfigError(f"{flag} needs something to validate on. Add --eval-data, such as --eval-data 5%.")

    def _settle(
        self, model: "Pretrained", found: FoundData, was: "Terms | None", ranks: int, scratch: Path, report: Report
    ) -> _Run:
        """What would be chosen for the model, the data and the device is, on a resume, what the run `was` given."""
        from shardwise.data.cache import ENCODING_VERSION
        from shardwise.recipes.finetune.continuity import Terms, config_terms
        from shardwise.recipes.plan.hardware import this_machine, usual_precision

        day, packer = date.fromisoformat(was.day) if was and was.day else date.today(), was.packer if was else "tight"
        seq_len = self.seq_len or (model.seq_len(None, was.seq_len) if was else None)
        device = this_machine(ranks).device
        data = found.prepare(model, seq_len, device, scratch, report, day, packer)
        tokens, lora, batch = data.tokens, self.flags.lora.checked(), was.batch_size if was else 0
        lora = lora and data.model.check_lora(replace(lora, packs_experts=was.packs_experts if was else True))
        rate = was and was.config.get("optimizer.params.lr")
        flags = replace(
            self.flags,
            usual_precision=was.precision if was else usual_precision(),
            usual_lr=rate or usual_lr(model.count_parameters(), bool(lora), self.from_scratch),
            usual_batch_size=DEFAULT_BATCH_SIZE if self.seq_len else usual_batch_size(tokens.seq_len, device),
        )
        batch_size = resolve_settings(flags, ranks, tokens.seq_len, self.steps, batch).batch_size
        steps = self.steps or max(1, math.ceil(round((self.epochs or 1) * tokens.rows / batch_size, 6)))
        if was and packer == "first-fit" and not (self.steps or self.epochs):  # its one pass may have had other rows
            steps = was.steps
        settings = resolve_settings(flags, ranks, tokens.seq_len, steps, batch)
        if lora and settings.parsed.moq and not lora.merge:
            raise ConfigError("MoQ rounds the base and the adapter together, so they make one model. Add --merge.")
        terms = Terms(
            model=self.model,
            model_digest=model.digest(),
            data=found.corpus.name,
            tokens_digest=tokens.digest,
            seed=self.seed,
            batch_size=batch_size,
            seq_len=tokens.seq_len,
            steps=steps,
            config=config_terms(settings),
            lora=lora.flags() if lora else {},
            model_origin=model.source.origin,
            tuning={
                key: list(each) if isinstance(each, tuple) else each
                for key, each in asdict(data.model.source.companions.tuning).items()
            },
            from_scratch=self.from_scratch,
            eval_digest=data.held_out.digest if data.held_out else "",
            day=day.isoformat(),
            encoding=ENCODING_VERSION,
            packer=packer,
            packs_experts=lora is None or lora.packs_experts,
        )
        return _Run(data, lora, settings, terms)


def _check_out(out: Path) -> None:
    model = out / "model"
    nearest = next(path for path in (model.absolute(), *model.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise ConfigError(f"cannot write to {out}: {nearest} is not a folder. Choose another --out.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise ConfigError(f"cannot write to {out}: no permission for {nearest}. Choose another --out.")
    check_free(out)
