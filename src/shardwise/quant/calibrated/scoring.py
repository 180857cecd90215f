"""The model as it is, against the model with its rounded weights."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from shardwise.errors import DataError
from shardwise.quant.calibrated.batches import InputBatch
from shardwise.quant.calibrated.plan import BlockOrder, Steps
from shardwise.quant.calibrated.predictions import AT_ONCE, is_causal, judged_in
from shardwise.quant.calibrated.stream import StandIns
from shardwise.quant.calibrated.streaming import Ranks

_MOST_TOKENS = 1 << 14  # whose activations are kept for one reading of a paged model


class Scores(NamedTuple):
    perplexity_before: float | None = None
    perplexity_after: float | None = None
    kl: float | None = None
    scored_tokens: int = 0
    top_token_agreement: float | None = None


def score(plan: BlockOrder, weights: StandIns, batches: Sequence[InputBatch], steps: Steps, ranks: Ranks) -> Scores:
    """Only a causal language model has a perplexity. Then all is over the positions that have a token to predict."""
    own, sums = ranks.own(batches), torch.zeros(6, dtype=torch.float64)
    groups, blocks = list(_groups(own)), plan.blocks if plan.scores_by_blocks else []
    advance: Callable[[], None] = steps("Evaluating", len(groups) * len(blocks) + len(own))
    for group in groups:
        streams = plan.stream(group), plan.stream(group, weights)
        for block in plan.walk(blocks=blocks):
            for stream in streams:
                stream.pass_through(block)
            advance()
        for index, batch in enumerate(group):
            sums += _compared(plan.model, batch, *(stream.logits(index) for stream in streams))
            advance()
    *losses, divergence, agreed, targets, predictions = ranks.sum(sums)
    if not predictions:
        return Scores()
    before, after = (float((loss / targets).exp()) if targets else None for loss in losses)
    kl, agreement = max(0.0, float(divergence / predictions)), float(agreed / predictions)
    return Scores(before, after, kl, int(predictions), agreement)


def _groups(batches: Sequence[InputBatch]) -> Iterator[list[InputBatch]]:
    group, tokens = list[InputBatch](), 0
    for batch in batches:
        if group and tokens + batch.tokens > _MOST_TOKENS:
            yield group
            group, tokens = [], 0
        group.append(batch)
        tokens += batch.tokens
    if group:
        yield group


def _compared(model: nn.Module, batch: InputBatch, before: Tensor | None, after: Tensor | None) -> Tensor:
    """The sums of both losses, of the KL and of equal top tokens, and the numbers of targets and of predictions."""
    sums = torch.zeros(6, dtype=torch.float64)
    if before is None or after is None:
        return sums
    judged, ids = judged_in(model, batch, before), batch.kwargs.get("input_ids")
    labels = torch.full_like(judged, -1, dtype=torch.int64)
    if is_causal(model) and ids is not None and ids.shape == before.shape[:-1]:
        labels = ids.long().masked_fill(~judged.view(ids.shape), -1).roll(-1, -1)
        labels[..., -1] = -1
        labels = labels if batch.labels is None else batch.labels.to(labels.device)
        judged = judged & (labels.flatten() >= 0)
    before, after, labels = before.flatten(0, -2), after.flatten(0, -2), labels.flatten()
    for rows in judged.nonzero()[:, 0].split(max(1, AT_ONCE // before.shape[1])):
        log_p, log_q = (each[rows].log_softmax(1, dtype=torch.float32) for each in (before, after))
        if log_p.isnan().any():
            raise DataError(f"The model's logits for {batch.label} are not finite. Try it in float32.")
        for index, each in enumerate((log_p, log_q)):
            sums[index] += float(nn.functional.nll_loss(each, labels[rows], ignore_index=-1, reduction="sum"))
        sums[2] += float(((log_p - log_q) * log_p.exp()).masked_fill_(log_p.isneginf(), 0).sum())
        sums[3] += int((log_p.argmax(1) == log_q.argmax(1)).sum())
    sums[4], sums[5] = int((labels[judged] >= 0).sum()), int(judged.sum())
    return sums
