"""Each block's mean eigenvalue of the Fisher matrix, which is the Hessian of the KL from the model as it is.

It is the covariance of the gradient under labels that the model draws itself, so its trace is the expected squared
length of that gradient. Unlike the loss's Hessian it has no negative part, and one backward pass gives a good estimate.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise.quant.calibrated.batches import InputBatch
from shardwise.quant.calibrated.predictions import sampled_gradients
from shardwise.quant.curvature.graph import GradientGraph
from shardwise.quant.curvature.hessian import uses_fp16
from shardwise.quant.curvature.modes import without_hooks
from shardwise.quant.curvature.weights import Holder, LogicalParam

_FP16_SCALES = (2.0**4, 1.0, 2.0**-4, 2.0**-8)  # small, as these losses are sums and not means


class Draw(NamedTuple):
    loss: Tensor  # has the gradient of the summed loss under one draw of labels
    predictions: int


def draw_labels(model: nn.Module, call: InputBatch, output: Any, generator: torch.Generator) -> Draw:
    outputs, gradients, predictions = sampled_gradients(model, call, output, generator)
    terms = ((values * gradient).sum(dtype=torch.float32) for values, gradient in zip(outputs, gradients, strict=True))
    return Draw(sum(terms, torch.zeros(())), predictions)


def fisher_sample(
    holder: Holder, draws: Sequence[Draw], blocks: Mapping[str, Sequence[LogicalParam]]
) -> dict[str, float]:
    """Collective. One estimate for each block, for a prediction, from all ranks' `draws`. The graphs are kept.

    Labels are independent, so the squares of the batches' gradients add up, and no gradient travels between ranks.
    """
    weights = list(dict.fromkeys(weight for block in blocks.values() for weight in block))
    with without_hooks([weight.param for weight in weights]):
        for scale in _FP16_SCALES if uses_fp16(holder, [each.loss for each in draws]) else (1.0,):
            if (squares := _squared_gradients(holder, draws, weights, scale)).isfinite().all():
                break
    count, ranks = holder.reduce(torch.tensor([sum(each.predictions for each in draws), 1.0], device="cpu")).tolist()
    traces = dict(zip(weights, (squares / (max(count, 1) / ranks)).tolist(), strict=True))
    sizes = {name: sum(math.prod(weight.logical_shape) for weight in block) for name, block in blocks.items()}
    return {name: sum(traces[weight] for weight in block) / max(sizes[name], 1) for name, block in blocks.items()}


def _squared_gradients(holder: Holder, draws: Sequence[Draw], weights: Sequence[LogicalParam], scale: float) -> Tensor:
    sums = {weight: torch.zeros((), dtype=torch.float64, device=weight.param.device) for weight in weights}

    def take(weight: LogicalParam, gradient: Tensor) -> None:
        sums[weight] += holder.squared_length(weight, gradient)

    for draw in draws:
        graph = GradientGraph(weights)
        try:
            graph.differentiate(draw.loss, scale, take)
        finally:
            graph.close()
    shares = torch.stack([torch.zeros((), dtype=torch.float64), *(each.cpu() for each in sums.values())])
    return holder.reduce(shares)[1:] / scale**2
