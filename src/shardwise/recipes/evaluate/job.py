"""A model's perplexity on a data file, and its KL divergence from another model."""

import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardwise.comm import get_mesh
from shardwise.data.excerpts import documents_in
from shardwise.data.marks import Marked, count_targets
from shardwise.data.tokenfile import TokenFile
from shardwise.infer import init_inference
from shardwise.launch.events import Progress, Report
from shardwise.nn.fused_loss import chunk_tokens
from shardwise.recipes.finetune.output.metrics import peak_memory
from shardwise.recipes.finetune.settings import MICRO_BATCH_TOKENS, Precision
from shardwise.recipes.language_model import LanguageModel
from shardwise.recipes.pretrained import Pretrained


@dataclass(frozen=True)
class Evaluate:
    """A checked request, ready for every rank to run."""

    model: Pretrained
    against: Pretrained | None
    tokens: TokenFile
    precision: Precision

    def __call__(self, report: Report) -> dict[str, Any]:
        mesh = get_mesh()
        report(Progress("Loading the model"))
        model, reference = self._load(self.model), self._load(self.against) if self.against else None
        rows = self.tokens.open()
        size = mesh.data_size * max(1, MICRO_BATCH_TOKENS // self.tokens.seq_len)
        sums, tokens, began = torch.zeros(3, dtype=torch.float64), 0, time.perf_counter()
        context = 0
        report(Progress("Evaluating", 0, self.tokens.targets))
        for start in range(0, len(rows), size):
            batch = rows[start : start + size]
            own = score(model, reference, batch[mesh.data_rank :: mesh.data_size])
            scores, peaks = zip(*mesh.share([own.tolist(), peak_memory(mesh.device)]), strict=True)
            sums += torch.tensor(scores, dtype=torch.float64).sum(0) * mesh.data_size / mesh.world_size
            tokens, context = tokens + count_targets(batch), context + _count_context(batch)
            speed = tokens / (time.perf_counter() - began)
            report(Progress("Evaluating", tokens, self.tokens.targets, float(sums[0]) / tokens, speed, max(peaks)))
        loss, kl, other_loss = sums / tokens
        return {
            "model": self.model.source.description,
            "against": self.against and self.against.source.description,
            "perplexity": float(loss.exp()),
            "perplexity_against": float(other_loss.exp()) if reference else None,
            "kl": float(kl) if reference else None,
            "loss": float(loss),
            "tokens": tokens,
            "context_tokens": context,
            "tokens_per_second": speed,
            "peak_memory_bytes": max(peaks),
        }

    def _load(self, model: Pretrained) -> LanguageModel:
        if model.is_quantized:
            served = init_inference(model.source, dtype=self.precision)
            return LanguageModel(served.module, served, served.device, self.tokens.seq_len)
        config: dict[str, Any] = {
            "train_micro_batch_size_per_gpu": 1,
            "zero_optimization": {"stage": 3 if get_mesh().data_size > 1 else 0},
        }
        if self.precision != "fp32":
            config[self.precision] = {"enabled": True}
        engine = model.engine(config)
        engine.module.eval()
        return LanguageModel(engine.module, engine, engine.device, self.tokens.seq_len)


def _count_context(rows: Marked) -> int:
    """The tokens that are read and not predicted, such as prompts, besides the first of each document."""
    return sum(len(each) - 1 - count_targets(each) for each in documents_in(rows))


@torch.no_grad()
def score(model: LanguageModel, reference: LanguageModel | None, rows: Marked) -> Tensor:
    """Over the targets of `rows`, the sums of the cross-entropy, KL(reference || model) and the reference's own."""
    batch = model.batch(rows)
    sums = torch.zeros(3, device=batch.targets.device)
    size = chunk_tokens(2 * model.rule.width, sums.device)
    if reference is None and model.is_quantized:
        for hidden, targets in zip(model.hidden(batch).split(size), batch.targets.split(size), strict=True):
            sums[0] += torch.nn.functional.cross_entropy(model.logits(hidden), targets, reduction="sum")
        return sums
    if reference is None:
        sums[0] = model.loss(batch)
        return sums
    # One of the two may have a padded vocabulary.
    width = min(model.rule.width, reference.rule.width)
    parts = (model.hidden(batch), reference.hidden(reference.batch(rows)), batch.targets)
    for hidden, reference_hidden, targets in zip(*(part.split(size) for part in parts), strict=True):
        logits, others = model.logits(hidden), reference.logits(reference_hidden)
        sums[0] += torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
        sums[2] += torch.nn.functional.cross_entropy(others, targets, reduction="sum")
        log_q, log_p = logits[:, :width].log_softmax(1), others[:, :width].log_softmax(1)
        sums[1] += log_q.neg_().add_(log_p).mul_(log_p.exp_()).sum()
    return sums
