"""How much the model's predictions feel each matrix's outputs. No weight gets a gradient."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardwise.errors import DataError
from shardwise.kernels.heap import trim_heap
from shardwise.quant.calibrated.batches import Batch
from shardwise.quant.calibrated.borrowing import intercepted, with_constants
from shardwise.quant.calibrated.coupling import band_moments
from shardwise.quant.calibrated.dataflow import input_of
from shardwise.quant.calibrated.hessians import vectors
from shardwise.quant.calibrated.predictions import sampled_gradients
from shardwise.quant.targets import Target


class Felt:
    """Sums over the tokens, for one matrix."""

    def __init__(self) -> None:
        self.rows: Any = 0  # [outputs]: the trace of each row's block of the Fisher matrix
        self.bands: Any = 0
        self.tokens: dict[Batch, list[Tensor]] = defaultdict(list)  # squared lengths of gradients, for each call

    def add(self, batch: Batch, energies: Tensor, lengths: Tensor, gradient: Tensor) -> None:
        squares = (gradient := vectors(gradient, batch)).square()
        self.rows, self.bands = self.rows + energies @ squares, self.bands + band_moments(gradient)
        lengths.copy_(squares.sum(1))


def measure_gradients(
    model: nn.Module,
    blocks: Iterable[nn.Module],
    targets: Sequence[Target],
    batches: Sequence[Batch],
    begin: Callable[[], Callable[[], None]],
) -> tuple[dict[Target, Felt], int]:
    """Of the matrices that any gradient reaches, and the number of predictions."""
    felt, predictions, cause = dict[Target, Felt](), 0, "its outputs do not depend on them"
    for checkpointed in (list(blocks), []) if targets else ():  # a block that changes its arguments cannot run twice
        try:
            felt, predictions = _backward_passes(model, checkpointed, targets, batches, begin())
            break
        except torch.OutOfMemoryError:
            raise
        except (DataError, RuntimeError) as error:
            cause = str(error.__cause__ or error)
    for target, own in felt.items():
        if not own.rows.isfinite().all():
            raise DataError(
                f"The inputs or the gradients of {target.name} are not finite. Check the calibration, or use float32."
            )
    if not (felt := {target: own for target, own in felt.items() if own.rows.any()}):
        for batch in batches:
            batch.through(model)  # raises if the fault is the batch's
        message = "No gradient reaches this model's matrices (%s), so they all get one width."
        logging.getLogger("shardwise").warning(message, cause)
    return felt, predictions


def _backward_passes(
    model: nn.Module,
    checkpointed: Sequence[nn.Module],
    targets: Sequence[Target],
    batches: Sequence[Batch],
    advance: Callable[[], None],
) -> tuple[dict[Target, Felt], int]:
    watcher, generator, predictions = _Watcher(targets), torch.Generator().manual_seed(0), 0
    with with_constants(model), intercepted(watcher.targets, watcher.layer), torch.enable_grad():
        for batch in batches:
            watcher.batch = batch
            with intercepted(checkpointed, _checkpointed):
                outputs, gradients, count = sampled_gradients(model, batch, batch.through(model), generator)
            watcher.batch = None  # the blocks now run a second time
            if outputs:
                torch.autograd.grad(outputs, watcher.anchor, gradients, allow_unused=True)
            del outputs, gradients
            predictions += count
            advance()
    return {target: felt for target, felt in watcher.felt.items() if isinstance(felt.rows, Tensor)}, predictions


def _checkpointed(_: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    def call(*values: Any) -> Any:
        trim_heap()  # the graph's nodes split up the gaps that each block's activations leave
        return forward(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))

    return checkpoint(call, *args, *kwargs.values(), use_reentrant=False)  # it notices changes only to these


class _Watcher:
    def __init__(self, targets: Sequence[Target]) -> None:
        self.targets = {layer: target for target in targets for layer in target.layers}
        self.felt: dict[Target, Felt] = defaultdict(Felt)
        self.anchor = torch.zeros((), device=targets[0].param.device, requires_grad=True)  # all gradients lead here
        self.batch: Batch | None = None

    def layer(self, layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        target, input, output = self.targets[layer], input_of(args, kwargs), forward(*args, **kwargs)
        if not isinstance(output, Tensor) or output.shape != (*input.shape[:-1], target.shape[0]):
            return output
        output = output + self.anchor.to(output)
        if (batch := self.batch) is not None and output.requires_grad:
            energies, felt = vectors(input, batch).square_().sum(1), self.felt[target]
            felt.tokens[batch].append(lengths := torch.zeros_like(energies))
            output.register_hook(partial(felt.add, batch, energies, lengths))
        return output
