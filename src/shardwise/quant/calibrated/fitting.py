"""Rounds the blocks in order. Each matrix aims at the float model's outputs, from the inputs that it will get."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardwise import kernels
from shardwise.formats import Format, Packed
from shardwise.nn.quantized_weight import QuantizedWeight
from shardwise.quant.calibrated.batches import InputBatch
from shardwise.quant.calibrated.dataflow import SUMS, Readers, Stage, input_of, walk
from shardwise.quant.calibrated.hessians import Coupling, Factor, Moments, limits, vectors
from shardwise.quant.calibrated.patching import intercepted
from shardwise.quant.calibrated.rounding import round_matrix
from shardwise.quant.calibrated.sensitivity import floats_of
from shardwise.quant.calibrated.stream import Enough, Route, Stream
from shardwise.quant.targets import Target


def as_weight(target: Target, packed: Packed) -> QuantizedWeight:
    return target.weight_of(packed)


def round_blocks(
    model: nn.Module,
    route: Route,
    batches: Sequence[InputBatch],
    formats: Mapping[Target, Format],
    couplings: Mapping[Target, Coupling | None],
    weights: dict[Target, QuantizedWeight],
    advance: Callable[[], None],
) -> None:
    """Adds to `weights`, which has what is rounded already. The model itself keeps its floats."""
    exact, rounded = Stream(model, route, batches, {}), Stream(model, route, batches, weights)
    for block, stages in walk(exact, list(formats)):
        if not exact.remembers:
            rounded.forget()
        for stage in stages:
            for readers, fit in _fits(exact, rounded, block, stage).items():
                factor = fit.moments.factor()
                for target in readers.targets:
                    weight, format = floats_of(target), formats[target]
                    if factor is None:
                        packed = kernels.quantize(weight, format)
                    else:
                        packed = round_matrix(fit.corrected(weight, factor), format, factor, couplings.get(target))
                    weights[target] = as_weight(target, packed)
        exact.pass_through(block)
        rounded.pass_through(block)
        advance()


def _fits(exact: Stream, rounded: Stream, block: nn.Module, stage: Stage) -> dict[Readers, _Fit]:
    fits = {readers: _Fit(readers) for readers in stage}
    for index in range(len(rounded.batches)):
        ours = _Look(stage, rounded, index, block)
        theirs = _Look(stage, exact, index, block) if any(readers.is_aligned for readers in stage) else ours
        for fit in fits.values():
            fit.add(ours, theirs, index % 2)
    return fits


class _Look(TorchFunctionMode):
    """Plays a batch until it has seen a stage's inputs, and what its outputs are added to."""

    def __init__(self, stage: Stage, stream: Stream, index: int, block: nn.Module) -> None:
        super().__init__()
        self.inputs: dict[Readers, list[Tensor]] = defaultdict(list)
        self.addends: dict[Readers, Tensor] = {}
        self._batch, self._stage = stream.batches[index], stage
        self._leaders = {layer: readers for readers in stage for layer in readers.targets[0].layers}
        self._blanks: list[tuple[Tensor, Readers]] = []
        self._is_inside = False
        with intercepted(self._leaders, self._layer):
            stream.play(index, block, self._inside)

    @contextmanager
    def _inside(self) -> Iterator[None]:
        self._is_inside = True
        with self if any(readers.is_added for readers in self._stage) else nullcontext():
            yield
        self._is_inside = False

    def _layer(self, layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_inside:
            return forward(*args, **kwargs)
        readers, input = self._leaders[layer], input_of(args, kwargs)
        if input.shape[-1] != readers.targets[0].shape[1]:  # the layer says best what is wrong with this batch
            return forward(*args, **kwargs)
        self.inputs[readers].append(vectors(input, self._batch))
        if readers.is_added:  # nothing else in this stage depends on the product
            self._blanks.append((input.new_zeros(*input.shape[:-1], readers.targets[0].shape[0]), readers))
            return self._blanks[-1][0]
        self._stop_if_done()
        return forward(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for blank, readers in self._blanks if func in SUMS else ():
            if readers not in self.addends and any(each is blank for each in args):
                self.addends[readers] = vectors(result, self._batch)
                self._stop_if_done()
        return result

    def _stop_if_done(self) -> None:
        if all(r in self.addends if r.is_added else len(self.inputs[r]) == r.calls > 0 for r in self._stage):
            raise Enough


class _Fit:
    """A regression of the error that the rounded model has made so far on the inputs of some matrices."""

    def __init__(self, readers: Readers) -> None:
        self._readers, first = readers, readers.targets[0]
        (outputs, inputs), device = first.shape, first.param.device
        self.moments = Moments(first.name, inputs, device)
        self._weight = floats_of(first) if readers.is_added else None
        # For each half of the batches. Without a sum the errors are those of the inputs, which serve all the matrices.
        shape = 2, outputs if readers.is_added else inputs, inputs if readers.is_aligned else 0
        self._products = torch.zeros(shape, dtype=torch.float32, device=device)

    def add(self, ours: _Look, theirs: _Look, half: int) -> None:
        readers = self._readers
        shapes = [[each.shape for each in look.inputs[readers]] for look in (ours, theirs)]
        for index, inputs in enumerate(ours.inputs[readers]):
            if not len(inputs):
                continue
            self.moments.add(limited := inputs * (factors := limits(inputs)))
            if readers.is_aligned and shapes[0] == shapes[1]:
                errors = theirs.inputs[readers][index] - inputs
                if self._weight is not None:
                    errors = errors @ self._weight.T
                    if readers in ours.addends and readers in theirs.addends:
                        errors += theirs.addends[readers] - ours.addends[readers]
                errors *= factors
                self._products[half].addmm_(errors.mul_(limits(errors, 2)).T, limited)

    def corrected(self, weight: Tensor, factor: Factor) -> Tensor:
        """Most of such a fit is chance. Each range of directions keeps the share on which the two halves agree."""
        if not self._products.any() or not self._products.isfinite().all():
            return weight
        first, second = (factor.whiten(half) for half in self._products)
        if self._weight is None:
            first, second = weight @ first, weight @ second
        change, agreed = first + second, 4 * (first * second).sum(0)
        totals = change.square().sum(0)
        for start, stop in pairwise([0, *(4**power for power in range(1, 10) if 4**power < len(totals)), None]):
            change[:, start:stop] *= (agreed[start:stop].sum() / totals[start:stop].sum()).nan_to_num().clamp(0, 1)
        return weight + factor.in_place(torch.linalg.solve_triangular(factor.lower, change, upper=False, left=False))
