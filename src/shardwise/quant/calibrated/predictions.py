"""Reads a model's output: as distributions where it has logits, and as plain numbers elsewhere."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.materialize.adapters import unwrapped
from shardwise.materialize.conversion import is_transformers_model
from shardwise.quant.calibrated.batches import InputBatch
from shardwise.torch_internals import tree_leaves

AT_ONCE = 1 << 20  # logits


def floats_in(output: Any) -> list[Tensor]:
    found = []
    for leaf in tree_leaves(output):
        if isinstance(leaf, Tensor) and leaf.is_floating_point():
            found.append(leaf)
        elif is_dataclass(leaf) or isinstance(leaf, Mapping):
            named = (
                leaf if isinstance(leaf, Mapping) else {each.name: getattr(leaf, each.name) for each in fields(leaf)}
            )
            found += floats_in(list(named.values()))
    return found


def logits_in(model: nn.Module, batch: InputBatch, output: Any) -> Tensor | None:
    """What is called so, or else has a value for each token of the input and each row of an embedding."""
    named = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    if isinstance(named, Tensor):
        return named if named.dim() > 1 and named.shape[-1] > 1 else None
    if (ids := batch.ids) is None or isinstance(output, Mapping):
        return None
    sizes = [module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding)]
    return next((each for each in floats_in(output) if each.shape == (*ids.shape, max(sizes, default=0))), None)


def judged_in(model: nn.Module, batch: InputBatch, values: Tensor) -> Tensor:
    """Which of an output's vectors are no padding."""
    has_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    real = batch.real(values.shape[:-1], ["decoder_attention_mask" if has_decoder else "attention_mask"])
    return values.new_ones(values.shape[:-1].numel(), dtype=torch.bool) if real is None else real.to(values.device)


def sampled_gradients(
    model: nn.Module, batch: InputBatch, output: Any, generator: torch.Generator
) -> tuple[list[Tensor], list[Tensor], int]:
    """Outputs, the gradients at them of a loss whose labels the model draws itself, and the number of predictions.

    The covariance of such gradients is the Fisher matrix, which is the Hessian of the KL from the model as it is. An
    output that is no distribution counts as the mean of a Gaussian, whose KL is half the squared error.
    """
    logits = logits_in(model, batch, output)
    outputs = [each for each in (floats_in(output) if logits is None else [logits]) if each.requires_grad]
    gradients, count = [], 1
    for values in outputs:
        rows = torch.atleast_2d(values.detach()).flatten(0, -2)
        judged = judged_in(model, batch, torch.atleast_2d(values))
        if logits is None:
            gradient = torch.randint(2, rows.shape, generator=generator).to(rows).mul_(2).sub_(1)
        else:
            gradient, step = torch.empty_like(rows), max(1, AT_ONCE // rows.shape[1])
            for part, room in zip(rows.split(step), gradient.split(step), strict=True):
                room.copy_(_gradient_of_a_draw(part, generator))
        gradients.append(gradient.masked_fill_(~judged[:, None], 0).view(values.shape))
        count = max(count, int(judged.sum()))
    return outputs, gradients, count


def _gradient_of_a_draw(logits: Tensor, generator: torch.Generator) -> Tensor:
    chances = logits.softmax(1, dtype=torch.float32)
    totals = chances.cumsum(1)
    draws = torch.rand(len(logits), 1, generator=generator).to(totals) * totals[:, -1:]
    labels = torch.searchsorted(totals, draws).clamp_(max=logits.shape[1] - 1)
    return chances.scatter_(1, labels, chances.gather(1, labels) - 1)


def is_causal(model: nn.Module) -> bool:
    base: Any = unwrapped(model)
    return is_transformers_model(base) and base.can_generate() and not base.config.is_encoder_decoder
