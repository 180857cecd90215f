"""Fine-tune a causal language model on a data file."""

import time
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from shardwise.comm import get_mesh
from shardwise.config import load_config
from shardwise.errors import ConfigError
from shardwise.recipes.batches import batch_rows
from shardwise.recipes.encoding import Marked
from shardwise.recipes.events import Note, Progress, Report
from shardwise.recipes.language_model import LanguageModel
from shardwise.recipes.metrics import MetricsLog, peak_memory
from shardwise.recipes.packing import TokenFile, count_targets
from shardwise.recipes.pretrained import Pretrained
from shardwise.recipes.settings import Settings, default_schedule
from shardwise.train import Engine
from shardwise.train.optimizers import build_optimizer
from shardwise.train.schedules import build_scheduler

_SAMPLE_TOKENS = 40


@dataclass(frozen=True)
class Finetune:
    """A checked request, ready for every rank to run."""

    model: Pretrained
    tokens: TokenFile
    settings: Settings
    out: Path
    steps: int
    seed: int
    activation_checkpointing: bool
    sample_prompt: str | None

    def __call__(self, report: Report) -> dict[str, Any]:
        mesh = get_mesh()
        report(Progress("Loading the model"))
        engine = self._build_engine()
        result = self._train(engine, report)
        report(Progress("Saving the model"))
        engine.export(self.out / "model")
        with mesh.together("saving the tokenizer"):
            if mesh.rank == 0:
                self.model.tokenizer().save_pretrained(self.out / "model")
        if self.sample_prompt is not None:
            report(Progress("Writing a sample"))
            result["sample"] = self._sample(engine, self.sample_prompt)
        return result | {
            "peak_memory_bytes": max(mesh.share(peak_memory(engine.device))),
            "model": str(self.out / "model"),
        }

    def _build_engine(self) -> Engine:
        schedule = partial(torch.optim.lr_scheduler.LambdaLR, lr_lambda=lambda k: default_schedule(k, self.steps))
        engine = self.model.engine(
            self.settings.config,
            self.activation_checkpointing,
            seed=self.seed,
            lr_scheduler=schedule if self.settings.default_schedule else None,
        )
        engine.module.train()
        torch.manual_seed(self.seed + get_mesh().coord.data)  # dropout differs between the ranks' rows
        return engine

    def _train(self, engine: Engine, report: Report) -> dict[str, Any]:
        mesh = get_mesh()
        model = LanguageModel(engine.module, engine, engine.device)
        if not model.packs:
            report(Note("This architecture cannot keep packed documents apart, so each runs in a row of its own."))
        rows, losses, tokens, seconds = self.tokens.open(), [], 0, 0.0
        with ExitStack() as stack:
            with mesh.together("opening the metrics"):
                log = stack.enter_context(closing(self._open_log())) if mesh.rank == 0 else None
            report(Progress("Training", 0, self.steps))
            for step in range(1, self.steps + 1):
                began, lr = time.perf_counter(), engine.get_lr()[0]
                batch = rows[batch_rows(step - 1, self.settings.batch_size, len(rows), self.seed)]
                own_loss = train_step(engine, model, batch, self.settings)
                rank_losses, peaks = zip(*mesh.share([own_loss, peak_memory(engine.device)]), strict=True)
                took, count, loss = time.perf_counter() - began, count_targets(batch), sum(rank_losses) / len(peaks)
                losses.append(loss)
                tokens, seconds = tokens + count, seconds + took
                report(Progress("Training", step, self.steps, loss, count / took, max(peaks)))
                norm = engine.get_global_grad_norm()
                if log:
                    values = {"loss": loss, "lr": lr, "grad_norm": None if norm is None else float(norm)}
                    speed = {"tokens": tokens, "tokens_per_second": count / took, "peak_memory_bytes": max(peaks)}
                    log.write(step, {**values, **speed, "skipped_steps": engine.skipped_steps})
        return {
            "losses": losses,
            "tokens_per_second": tokens / seconds,
            "tokens": tokens,
            "steps": self.steps,
            "skipped_steps": engine.skipped_steps,
        }

    def _open_log(self) -> MetricsLog:
        try:
            self.out.mkdir(parents=True, exist_ok=True)
            return MetricsLog(self.out)
        except OSError as error:
            raise ConfigError(f"cannot write to {self.out}: {error.strerror}. Choose another --out.") from error

    def _sample(self, engine: Engine, prompt: str) -> str:
        tokenizer = self.model.tokenizer()
        inputs = tokenizer(prompt, return_tensors="pt").to(engine.device)
        engine.module.eval()
        ids = engine.generate(
            **inputs,
            max_new_tokens=_SAMPLE_TOKENS,
            do_sample=False,
            no_repeat_ngram_size=3,
            pad_token_id=tokenizer.eos_token_id,
        )
        return tokenizer.decode(ids[0], skip_special_tokens=True)


def check_optimizer(settings: Settings) -> None:
    """Build the config's optimizer and scheduler for one number, so that their faults show before any rank starts."""
    config = load_config(settings.config | {"train_batch_size": None}, 1)
    if config.optimizer:
        optimizer = build_optimizer(config.optimizer, [torch.zeros(1, 1, requires_grad=True)])
        if config.scheduler:
            build_scheduler(config.scheduler, optimizer)


def train_step(engine: Engine, model: LanguageModel, rows: Marked, settings: Settings) -> float:
    """One update from the global batch `rows`. The ranks' results average to its mean loss."""
    mesh, turns = get_mesh(), settings.accumulation_steps
    own = rows[mesh.coord.data :: mesh.data_size]
    # The engine averages over ranks and micro-batches; this turns that into the mean over the batch's targets.
    factor = mesh.data_size * turns / count_targets(rows)
    total = torch.zeros((), device=engine.device)
    for turn in range(turns):
        loss = model.loss(model.batch(own[turn::turns]), factor)
        total += loss.detach()
        engine.backward(loss)
        engine.step()
    return total.item() / turns
