"""Predicts the KL that rounding a matrix to a format will cause, after error compensation."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.formats import BlockFormat, Format
from shardwise.quant.calibrated.damage.gradients import Felt
from shardwise.quant.calibrated.damage.hessians import Coupling, Moments, couple, limits, vectors
from shardwise.quant.calibrated.dataflow import Readers, input_of
from shardwise.quant.calibrated.experts import Expert, RoutedTokens, Routing
from shardwise.quant.calibrated.patching import intercepted
from shardwise.quant.calibrated.plan import BlockOrder
from shardwise.quant.calibrated.rounding import rounding_errors
from shardwise.quant.calibrated.stream import Stream
from shardwise.quant.calibrated.tables import TableSensitivity
from shardwise.quant.targets import Target

Calls = dict[tuple[int, int], Any]  # by batch and call: a layer's input vectors, or the `Routing` of its experts

_SAMPLED_EXPERTS = 8
_SAMPLED_ROWS = 32
_FINE = 5  # bits, beyond which each leaves a quarter of the error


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
        if not (total := float((self.rows * energies).double().sum())) > 0:
            return [0.0] * len(formats)
        drawn = _drawn(self.rows * energies, _SAMPLED_ROWS)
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
    return target.as_matrix(target.param.detach()).float()


def _drawn(shares: Tensor, count: int) -> Tensor:
    """Indices, evenly spaced over the sum of the shares."""
    totals = shares.cpu().double().cumsum(0)
    marks = (torch.arange(count, dtype=torch.float64) + 0.5) * totals[-1] / count
    return torch.searchsorted(totals, marks).to(shares.device)


def of_block(
    plan: BlockOrder, stream: Stream, block: nn.Module, felt: Mapping[Target, Felt], predictions: int
) -> Iterator[tuple[Target, Sensitivity]]:
    """Passes the stream through the block, and measures those of its matrices that are `felt`."""
    groups = [readers for stage in plan.stages[block] for readers in stage]
    groups = [replace(each, targets=kept) for each in groups if (kept := [t for t in each.targets if t in felt])]
    for readers, calls in _calls(stream, block, groups).items():
        measure = _of_experts if readers.are_experts else _of_readers
        for target, (columns, coupling) in measure(readers, calls, felt).items():
            rows = felt[target].rows
            curvature = float(rows.sum()) / (predictions * target.param.numel())
            if columns.any():
                yield target, Sensitivity(curvature, rows / rows.sum(), columns / (2 * predictions), coupling)


def of_table(target: Target, samples: Sequence[Tensor], predictions: int) -> Iterator[tuple[Target, TableSensitivity]]:
    moments, parts = Moments(target.name, target.shape[1], target.param.device), []
    for rows in samples:
        moments.add(rows * limits(rows))
        parts.append((rows, None, rows.new_ones(1, len(rows))))
    if (factor := moments.factor()) is not None and (columns := _columns(target, parts)) is not None:
        curvature = sum(float(rows.square().sum()) for rows in samples) / (predictions * target.param.numel())
        yield target, TableSensitivity(curvature, columns[0] / (2 * predictions), factor)


def _calls(stream: Stream, block: nn.Module, groups: Sequence[Readers]) -> dict[Readers, Calls]:
    leaders = {layer: readers for readers in groups for layer in readers.layers}
    seen: dict[Readers, Calls] = defaultdict(dict)

    def keep(layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        readers, batch = leaders[layer], stream.batches[stream.index]
        key = stream.index, sum(index == stream.index for index, _ in seen[readers])
        if readers.are_experts:
            routing = Routing.of(layer, batch, args, kwargs)
            seen[readers][key] = routing._replace(hidden=routing.hidden.clone())
        else:
            seen[readers][key] = vectors(input_of(args, kwargs), batch)
        return forward(*args, **kwargs)

    with intercepted(leaders, keep):
        stream.pass_through(block, always=bool(groups))
    return seen


def _lengths(felt: Felt, call: tuple[int, int], like: Tensor) -> Tensor:
    """Zeros for a call that had no gradient."""
    lengths = felt.tokens.get(call)
    return torch.zeros_like(like, dtype=torch.float32) if lengths is None or lengths.shape != like.shape else lengths


def _of_readers(
    readers: Readers, calls: Calls, felt: Mapping[Target, Felt]
) -> dict[Target, tuple[Tensor, Coupling | None]]:
    targets = readers.targets
    parts = [
        (rows, None, torch.stack([_lengths(felt[target], call, rows[:, 0]) for target in targets]))
        for call, rows in calls.items()
        if len(rows)
    ]
    if (columns := _columns(targets[0], parts)) is None:
        return {}
    return {each: (own, couple(felt[each].bands, floats_of(each))) for each, own in zip(targets, columns, strict=True)}


def _of_experts(
    readers: Readers, calls: Calls, felt: Mapping[Target, Felt]
) -> dict[Target, tuple[Tensor, Coupling | None]]:
    """A stack has one format, so only its experts' sum counts. A few tell what share of that compensation leaves."""
    routed = RoutedTokens.joined([routing.tokens() for routing in calls.values()])
    found: dict[Target, tuple[Tensor, Coupling | None]] = {}
    for target in readers.targets:
        lengths = torch.cat([_lengths(felt[target], call, each.gates)[each.is_real] for call, each in calls.items()])
        traces = felt[target].rows.view(target.experts, -1).sum(1)
        total, draws = traces.new_zeros(target.shape[1]), 0
        for index, count in zip(*_drawn(traces, _SAMPLED_EXPERTS).unique(return_counts=True), strict=True):
            expert, sample = Expert(readers.layers[0], int(index)), routed.of(int(index))
            rows, own = routed.inputs[sample.tokens], lengths.new_zeros(1, len(sample.tokens))
            own[0, : len(sample.slots)] = lengths[sample.tokens[: len(sample.slots)], sample.slots]
            if target.attribute == expert.last:
                rows = expert.activate(rows @ expert.matrix(expert.first).float().T)
            if (columns := _columns(target, [(rows, sample.weights, own)])) is not None:
                total, draws = total + count * columns[0] / traces[index], draws + int(count)
        found[target] = total * traces.sum() / max(1, draws), None
    return found


def _columns(target: Target, parts: Sequence[tuple[Tensor, Tensor | None, Tensor]]) -> Tensor | None:
    """[matrices, inputs]. A part has input vectors, any weights of them, and each matrix's gradients' `_lengths`."""
    moments, factors = Moments(target.name, target.shape[1], target.param.device), []
    for rows, weights, _ in parts:
        factors.append(limits(rows) if weights is None else limits(rows) * weights)
        moments.add(rows * factors[-1], weights)
    if (factor := moments.factor()) is None:
        return None
    columns = factor.lower.new_zeros(len(parts[0][2]), target.shape[1])
    for (rows, _, lengths), scales in zip(parts, factors, strict=True):
        # Compensation leaves what the weaker inputs do not explain. Each token is judged as if the Hessian lacked it.
        squares = factor.whiten(rows).square_()
        leverages = (squares.cumsum(1) - squares).mul_(scales.square())
        columns += lengths @ squares.div_(leverages.neg_().add_(1).clamp_(min=0.05).square_())
    return factor.in_place(columns) * factor.costs
