"""What `shardwise train` is asked for. The quick checks come first, and torch is imported only once they pass."""

import math
import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from shardwise.errors import ConfigError
from shardwise.launch.events import Job, Note, Progress, Report
from shardwise.recipes.finetune.lock import check_free
from shardwise.recipes.finetune.settings import DEFAULT_SEQ_LEN, Flags, Saving, Settings, resolve_settings
from shardwise.recipes.tokenizing import DataFile


@dataclass(frozen=True)
class TrainRequest:
    model: str
    data: Path
    out: Path
    flags: Flags
    steps: int | None = None
    seq_len: int | None = None
    seed: int = 0
    saving: Saving | None = field(default_factory=Saving)  # None: no checkpoints, and no model
    epochs: float | None = None  # in place of `steps`

    def prepare(self, ranks: int, scratch: Path, report: Report) -> Job:
        lora = self.flags.lora.checked()
        if self.epochs is not None and (self.steps or not 0 < self.epochs < math.inf):
            raise ConfigError("--epochs must be a positive number, and takes the place of --steps. Give one of them.")
        settings = resolve_settings(self.flags, ranks, self.seq_len or DEFAULT_SEQ_LEN, self.steps, saved_batch=None)
        _check_out(self.out)
        data = DataFile.checked(self.data, report)
        report(Progress("Finding the model"))
        from shardwise.materialize.report import listing
        from shardwise.recipes.finetune.continuity import Terms, config_terms
        from shardwise.recipes.finetune.job import Finetune, check_optimizer
        from shardwise.recipes.finetune.run_folder import RunFolder
        from shardwise.recipes.plan.advice import advise
        from shardwise.recipes.plan.hardware import this_machine, usual_precision
        from shardwise.recipes.pretrained import Pretrained

        flags = replace(self.flags, usual_precision=usual_precision())
        check_optimizer(settings.parsed)
        # Only to tell a mistake early: the job looks again once it holds the folder.
        inputs = (self.data, *filter(None, [self.flags.config]))
        folder = RunFolder(self.out, bool(self.saving and self.saving.overwrite), inputs)
        saved = folder.survey().record
        model = Pretrained.find(self.model, merged=True)
        lora = lora and model.check_lora(lora)
        seq_len = model.seq_len(self.seq_len, DEFAULT_SEQ_LEN)
        tokens = data.tokenize(model.tokenizer(), seq_len, scratch, report)
        model.check_tokens(tokens)
        folder, digest = replace(folder, inputs=(*inputs, *model.source.folders)), model.digest()

        def settle(saved_batch: int) -> tuple[Settings, Terms]:
            batch_size = resolve_settings(flags, ranks, seq_len, self.steps, saved_batch).batch_size
            steps = self.steps or max(1, math.ceil(round((self.epochs or 1) * tokens.rows / batch_size, 6)))
            settings = resolve_settings(flags, ranks, seq_len, steps, saved_batch)
            return settings, Terms(
                model=self.model,
                model_digest=digest,
                data=str(self.data),
                tokens_digest=tokens.digest,
                seed=self.seed,
                batch_size=batch_size,
                seq_len=seq_len,
                steps=steps,
                config=config_terms(settings),
                lora=lora.flags() if lora else {},
                model_origin=model.source.origin,
            )

        settings, terms = settle(saved.terms.batch_size if saved else 0)
        if folder.survey(terms).record is None and saved:  # --overwrite removes that run, and its batch size with it
            settings, terms = settle(0)
        for note in settings.notes:
            report(Note(note))
        steps = terms.steps
        axes = {"sequence": settings.parsed.sequence_size, "tensor": settings.parsed.tensor_size}
        split, experts = math.prod(axes.values()), settings.parsed.expert_size
        copies = ranks // split
        mesh = "".join(f" x {size} {name}" for name, size in axes.items() if size > 1)
        report(
            Note(
                f"{steps:,} steps of {settings.batch_size} x {seq_len} tokens, "
                f"{steps * settings.batch_size / tokens.rows:,.2f} passes over the data's {tokens.targets:,} tokens; "
                f"ZeRO stage {settings.parsed.stage} on {ranks} rank{'s' * (ranks > 1)}"
                f"{f', {copies} data{mesh}' * (split > 1)}{f', with the experts split over {experts}' * (experts > 1)}."
            )
        )
        if lora:
            report(Note(f"LoRA of rank {lora.rank} on {listing(lora.targets)}."))
        if settings.batch_size < copies:
            busy = settings.batch_size * split
            report(Note(f"Only {busy} of the {ranks} ranks get a row. Raise --batch-size to use all."))
        if warning := advise(self.model, model.config(), settings, seq_len, lora, this_machine(ranks)):
            report(Note(warning))
        return Finetune(model, tokens, settings, folder, terms, self.saving, lora)


def _check_out(out: Path) -> None:
    model = out / "model"
    nearest = next(path for path in (model.absolute(), *model.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise ConfigError(f"cannot write to {out}: {nearest} is not a folder. Choose another --out.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise ConfigError(f"cannot write to {out}: no permission for {nearest}. Choose another --out.")
    check_free(out)
