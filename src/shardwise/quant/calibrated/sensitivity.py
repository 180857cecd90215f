"""Predicts the KL that rounding a matrix to a format will cause, after error compensation."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardwise.errors import DataError
from shardwise.formats import BlockFormat, Format
from shardwise.kernels.heap import trim_heap
from shardwise.quant.calibrated.batches import InputBatch
from shardwise.quant.calibrated.dataflow import Readers, input_of, walk
from shardwise.quant.calibrated.hessians import Coupling, Moments, band_moments, couple, limits, vectors
from shardwise.quant.calibrated.patching import intercepted, with_constants
from shardwise.quant.calibrated.predictions import sampled_gradients
from shardwise.quant.calibrated.rounding import rounding_errors
from shardwise.quant.calibrated.stream import Route, Stream
from shardwise.quant.targets import Target

Steps = Callable[[str, int], Callable[[], None]]  # begins a stage of so many steps, and gives what counts one

_SAMPLED_ROWS = 32
_FINE = 5  # bits, beyond which each leaves a quarter of the error


class Felt:
    """Sums over the tokens, for one matrix."""

    def __init__(self) -> None:
        self.rows: Any = 0  # [outputs]: the trace of each row's block of the Fisher matrix
        self.bands: Any = 0
        self.tokens: dict[InputBatch, list[Tensor]] = defaultdict(list)  # squared lengths of gradients, for each call

    def add(self, batch: InputBatch, energies: Tensor, lengths: Tensor, gradient: Tensor) -> None:
        squares = (gradient := vectors(gradient, batch)).square()
        self.rows, self.bands = self.rows + energies @ squares, self.bands + band_moments(gradient)
        lengths.copy_(squares.sum(1))


def measure_gradients(
    model: nn.Module,
    blocks: Iterable[nn.Module],
    targets: Sequence[Target],
    batches: Sequence[InputBatch],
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
    batches: Sequence[InputBatch],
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
        self.batch: InputBatch | None = None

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


@dataclass(frozen=True, eq=False)
class Sensitivity:
    """A rounding error e in row i and column j adds `rows[i] * columns[j] * e**2` to the KL of a prediction."""

    curvature: float  # the mean eigenvalue of the matrix's block of the Fisher matrix
    rows: Tensor
    columns: Tensor
    coupling: Coupling | None

    def damages(self, target: Target, formats: Sequence[Format]) -> list[float]:
        """From rounding a few rows, drawn in proportion to what each stands to lose."""
        weight = floats_of(target)
        energies = weight.square() @ self.columns
        totals = (self.rows * energies).cpu().double().cumsum(0)
        if not (total := float(totals[-1])) > 0:
            return [0.0] * len(formats)
        marks = (torch.arange(_SAMPLED_ROWS, dtype=torch.float64) + 0.5) * total / _SAMPLED_ROWS
        drawn = torch.searchsorted(totals, marks).to(weight.device)
        sample, total = weight[drawn], total * (1 if self.coupling is None else self.coupling.remaining)
        coarse = [
            each if isinstance(each, BlockFormat) else replace(each, bits=min(each.bits, _FINE)) for each in formats
        ]
        shares = {
            format: float((rounding_errors(sample, format, self.columns) / energies[drawn]).mean())
            for format in set(coarse)
        }
        return [total * shares[near] / 4 ** (own.bits - near.bits) for own, near in zip(formats, coarse, strict=True)]


def floats_of(target: Target) -> Tensor:
    """[outputs, inputs] in float32. It may be the parameter's own memory."""
    weight = target.param.detach().float()
    return weight.T if target.transposed else weight


def measure_sensitivity(
    model: nn.Module, route: Route, targets: Sequence[Target], batches: Sequence[InputBatch], steps: Steps
) -> dict[Target, Sensitivity]:
    """Leaves out the matrices that the predictions did not depend on."""
    begin, found = partial(steps, "Measuring gradients", len(batches)), dict[Target, Sensitivity]()
    felt, predictions = measure_gradients(model, route.blocks, targets, batches, begin)
    stream, advance = Stream(model, route, batches, {}), steps("Measuring curvature", len(route.blocks))
    for block, stages in walk(stream, list(felt)):
        groups = [readers for stage in stages for readers in stage]
        for readers, inputs in _inputs(stream, block, groups).items():
            found |= _of_readers(readers, inputs, [felt.pop(target) for target in readers.targets], predictions)
        advance()
    return found


def _inputs(
    stream: Stream, block: nn.Module, groups: Sequence[Readers]
) -> dict[Readers, dict[InputBatch, list[Tensor]]]:
    leaders = {layer: readers for readers in groups for layer in readers.targets[0].layers}
    seen: dict[Readers, dict[InputBatch, list[Tensor]]] = defaultdict(lambda: defaultdict(list))

    def keep(layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        seen[leaders[layer]][stream.batch].append(vectors(input_of(args, kwargs), stream.batch))
        return forward(*args, **kwargs)

    with intercepted(leaders, keep):
        stream.pass_through(block, always=bool(groups))
    return seen


def _of_readers(
    readers: Readers, inputs: dict[InputBatch, list[Tensor]], felt: Sequence[Felt], predictions: int
) -> dict[Target, Sensitivity]:
    first = readers.targets[0]
    moments = Moments(first.name, first.shape[1], first.param.device)
    calls = [(batch, index, rows) for batch, each in inputs.items() for index, rows in enumerate(each) if len(rows)]
    for *_, rows in calls:
        moments.add(rows * limits(rows))
    if (factor := moments.factor()) is None:
        return {}
    columns = factor.lower.new_zeros(len(felt), first.shape[1])
    for batch, index, rows in calls:
        # Compensation leaves what the weaker inputs do not explain. Each token is judged as if the Hessian lacked it.
        squares = factor.whiten(rows).square_()
        leverages = (squares.cumsum(1) - squares).mul_(limits(rows).square_())
        squares /= leverages.neg_().add_(1).clamp_(min=0.05).square_()
        for own, sums in zip(felt, columns, strict=True):
            if index < len(lengths := own.tokens[batch]) and len(lengths[index]) == len(rows):
                sums += lengths[index] @ squares
    columns, found = factor.in_place(columns) * factor.costs / (2 * predictions), {}
    for target, own, sums in zip(readers.targets, felt, columns, strict=True):
        curvature = float(own.rows.sum()) / (predictions * target.param.numel())
        if sums.any():
            found[target] = Sensitivity(
                curvature, own.rows / own.rows.sum(), sums, couple(own.bands, floats_of(target))
            )
    return found
