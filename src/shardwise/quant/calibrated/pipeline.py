"""The stages in their order. The model keeps its floats until the last, so a failure leaves it as it was."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import nn

from shardwise import kernels
from shardwise.errors import ConfigError, DataError
from shardwise.formats import Format
from shardwise.kernels.heap import trim_heap
from shardwise.nn.quantized_weight import QuantizedWeight
from shardwise.policy import find_blocks
from shardwise.quant.accounting import account
from shardwise.quant.calibrated.batches import InputBatch, read_batches, spread
from shardwise.quant.calibrated.budget import Budget
from shardwise.quant.calibrated.fitting import as_weight, round_blocks
from shardwise.quant.calibrated.patching import undisturbed
from shardwise.quant.calibrated.predictions import Scores, score
from shardwise.quant.calibrated.sensitivity import Sensitivity, Steps, measure_sensitivity
from shardwise.quant.calibrated.settings import QuantizeSettings, check, check_amount, check_values, warn_of_little
from shardwise.quant.calibrated.stream import Route
from shardwise.quant.report import QuantizationReport
from shardwise.quant.targets import Target, install, warn_of_floats

Progress = Callable[[str, int, int], None]  # a stage, and how many of how many steps are done
Findings = dict[Target, tuple[float, float]]  # curvature and predicted damage

GRADIENT_TOKENS = 2560  # or a quarter of the calibration, up to `_MOST_GRADIENT_TOKENS`
_MOST_GRADIENT_TOKENS = 16384
_HELD_OUT_TOKENS = 2048  # or an eighth of the calibration, if that is less


def run(
    model: nn.Module,
    settings: QuantizeSettings,
    calibration: Any,
    progress: Progress | None = None,
    evaluation: Any = None,
    stored_dtype: Callable[[str], torch.dtype | None] = lambda name: None,
) -> QuantizationReport:
    budget, steps = check(model, settings), partial(_steps, progress)
    check_values(model, budget)
    if calibration is None and settings.method != "rtn":
        raise ConfigError('Quantizing by curvature needs calibration=: batches for the model. Or give method="rtn".')
    device, blocks, findings = next(model.parameters()).device, blocks_of(model, budget), Findings()
    with undisturbed(model, device):
        batches = [] if calibration is None else read_batches(model, calibration, "calibration", device)
        check_amount(settings, tokens := sum(batch.tokens for batch in batches))
        judged = [] if evaluation is None else read_batches(model, evaluation, "evaluation", device)
        if evaluation is not None and not judged:
            raise DataError("evaluation= has no tokens. Give some batches, or leave it out.")
        if judged and not Route(model, {}, judged[0]).has_logits:
            raise ConfigError("evaluation= is for perplexity and KL, and this model gives no logits. Leave it out.")
        weights = round_plainly(budget.outer)
        if settings.method == "rtn":
            formats, judged = budget.plain(), judged or (spread(batches, _HELD_OUT_TOKENS) if batches else [])
            weights |= round_plainly(formats, steps("Rounding", len(formats)))
        else:
            warn_of_little(budget, tokens)
            if evaluation is None and len(batches) > 3 and Route(model, {}, batches[0]).has_logits:
                judged = spread(batches, min(_HELD_OUT_TOKENS, tokens // 8))
                batches = [batch for batch in batches if batch not in judged]
            formats, findings = _calibrate(model, blocks, budget, batches, weights, steps)
        scores = score(model, weights, judged, steps("Evaluating", len(judged))) if judged else Scores()
        report = replace(account(model, budget.outer | formats, findings, stored_dtype), **scores._asdict())
        for target, weight in weights.items():
            install(target, weight.matrix, weight.dtype)
    trim_heap()
    warn_of_floats(model, budget.outer | formats)
    return report


def blocks_of(model: nn.Module, budget: Budget) -> dict[str, nn.Module]:
    """A model with no matrix in a block is one itself."""
    blocks = find_blocks(model)
    inside = {module for block in blocks.values() for module in block.modules()}
    return blocks if all(inside.issuperset(target.layers) for target in budget.options) else {"": model}


def round_plainly(
    formats: Mapping[Target, Format], advance: Callable[[], None] | None = None
) -> dict[Target, QuantizedWeight]:
    weights = {}
    for target, format in formats.items():
        weight = target.param.detach()
        weights[target] = as_weight(target, kernels.quantize(target.as_matrix(weight), format))
        if advance is not None:
            advance()
    return weights


def measure(
    model: nn.Module, blocks: Mapping[str, nn.Module], budget: Budget, batches: Sequence[InputBatch], steps: Steps
) -> dict[Target, Sensitivity]:
    share = sum(batch.tokens for batch in batches) // 4
    some = spread(batches, min(_MOST_GRADIENT_TOKENS, max(GRADIENT_TOKENS, share)))
    return measure_sensitivity(model, Route(model, blocks, some[0]), _multiplying(budget), some, steps)


def _calibrate(
    model: nn.Module,
    blocks: Mapping[str, nn.Module],
    budget: Budget,
    batches: Sequence[InputBatch],
    weights: dict[Target, QuantizedWeight],
    steps: Steps,
) -> tuple[dict[Target, Format], Findings]:
    measured, damages = measure(model, blocks, budget, batches, steps), {}
    advance = steps("Choosing widths", len(measured))
    for target, sensitivity in measured.items():
        options = budget.options[target]
        damages[target] = dict(zip(options, sensitivity.damages(target, options), strict=True))
        advance()
    formats, route = budget.spend(damages), Route(model, blocks, batches[0])
    couplings = {target: sensitivity.coupling for target, sensitivity in measured.items()}
    compensated = {target: formats[target] for target in _multiplying(budget)}
    weights |= round_plainly({target: format for target, format in formats.items() if target not in compensated})
    round_blocks(model, route, batches, compensated, couplings, weights, steps("Rounding", len(route.blocks)))
    return formats, {target: (own.curvature, damages[target][formats[target]]) for target, own in measured.items()}


def _multiplying(budget: Budget) -> list[Target]:
    """An embedding has no inputs to correlate."""
    return [
        target
        for target in budget.options
        if not target.experts and not any(isinstance(each, nn.Embedding) for each in target.layers)
    ]


def _steps(progress: Progress | None, stage: str, total: int) -> Callable[[], None]:
    done = count()

    def advance() -> None:
        trim_heap()
        if progress is not None:
            progress(stage, next(done), total)

    advance()
    return advance
