"""Rounds the blocks in order. Each matrix aims at the float model's outputs, from the inputs that it will get."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardwise import kernels
from shardwise.formats import Format, Packed
from shardwise.layout import even_share
from shardwise.nn.quantized_weight import PackedMatrix
from shardwise.quant.calibrated.batches import InputBatch
from shardwise.quant.calibrated.damage.hessians import BAND, Coupling, vectors
from shardwise.quant.calibrated.damage.sensitivity import floats_of
from shardwise.quant.calibrated.dataflow import SUMS, Readers, Stage, input_of
from shardwise.quant.calibrated.experts import Expert, RoutedTokens, Routing
from shardwise.quant.calibrated.patching import intercepted
from shardwise.quant.calibrated.plan import BlockOrder, Steps
from shardwise.quant.calibrated.regression import Regression
from shardwise.quant.calibrated.rounding import round_matrix
from shardwise.quant.calibrated.stream import Enough, StandIns, Stream
from shardwise.quant.calibrated.streaming import ALONE, Ranks, RoundedMatrices, joined, named
from shardwise.quant.targets import Target


def round_plainly(targets: Sequence[Target], formats: Mapping[Target, Format]) -> dict[Target, Packed]:
    return {target: kernels.quantize(target.as_matrix(target.param.detach()), formats[target]) for target in targets}


def round_blocks(
    plan: BlockOrder,
    batches: Sequence[InputBatch],
    rounded: RoundedMatrices,
    couplings: Mapping[Target, Coupling],
    steps: Steps,
    ranks: Ranks = ALONE,
) -> None:
    """Adds the blocks' matrices to `rounded`, but for those that a run has saved. The model keeps its floats."""
    blocks, done = plan.route.blocks, 0
    while done < len(blocks) and rounded.restore(f"block-{done}", plan.targets[blocks[done]]):
        done += 1
    if done == len(blocks):
        return
    own, weights = ranks.own(batches), StandIns(plan.model, list(rounded.formats), rounded, plan.pager)
    streams = plan.stream(own), plan.stream(own, weights)
    for index, block in enumerate(plan.walk(*streams, blocks=blocks)):
        if index in (0, done):
            advance = steps("Rounding", len(blocks), done) if index == done else steps("Replaying saved blocks", done)
        if index >= done:
            staged = {target for stage in plan.stages[block] for readers in stage for target in readers.targets}
            rounded.add(round_plainly([each for each in plan.targets[block] if each not in staged], rounded.formats))
            for stage in plan.stages[block]:
                rounded.add(_round_stage(*streams, block, stage, rounded.formats, couplings, ranks))
            rounded.save(f"block-{index}", plan.targets[block])
        for stream in streams:
            stream.pass_through(block)
        advance()


def _round_stage(
    exact: Stream,
    rounded: Stream,
    block: nn.Module,
    stage: Stage,
    formats: Mapping[Target, Format],
    couplings: Mapping[Target, Coupling],
    ranks: Ranks,
) -> dict[Target, Packed]:
    fits = [(_ExpertsFit if readers.are_experts else _Fit)(readers, ranks) for readers in stage]
    for index in range(len(rounded.batches)):
        ours = _Look(stage, rounded, index, block)
        theirs = _Look(stage, exact, index, block) if any(readers.is_aligned for readers in stage) else ours
        for fit in fits:
            fit.add(ours, theirs, index * ranks.size + ranks.rank)
    return {target: packed for fit in fits for target, packed in fit.round(formats, couplings).items()}


class _Look(TorchFunctionMode):
    """Plays a batch until it has seen a stage's inputs, and what its outputs are added to."""

    def __init__(self, stage: Stage, stream: Stream, index: int, block: nn.Module) -> None:
        super().__init__()
        self.inputs: dict[Readers, list[Any]] = defaultdict(list)  # vectors, or for experts a `Routing`
        self.addends: dict[Readers, Tensor] = {}
        self._batch, self._stage = stream.batches[index], stage
        self._leaders = {layer: readers for readers in stage for layer in readers.layers}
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
        if readers.are_experts:
            routing = Routing.of(layer, self._batch, args, kwargs)
            self.inputs[readers].append(routing._replace(hidden=routing.hidden.clone()))
            self._stop_if_done()
            return forward(*args, **kwargs)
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
    """Of matrices with the same inputs. The ranks sum what their batches show, and share the rows to round."""

    def __init__(self, readers: Readers, ranks: Ranks) -> None:
        self._readers, self._ranks, first = readers, ranks, readers.targets[0]
        self._weight = floats_of(first) if readers.is_added else None
        outputs = first.shape[0] if readers.is_added else 0
        self._errors = Regression(first.name, first.shape[1], first.param.device, readers.is_aligned, outputs, ranks)

    def add(self, ours: _Look, theirs: _Look, batch: int) -> None:
        readers = self._readers
        shapes = [[each.shape for each in look.inputs[readers]] for look in (ours, theirs)]
        for index, inputs in enumerate(ours.inputs[readers]):
            errors = None
            if readers.is_aligned and shapes[0] == shapes[1]:
                errors = theirs.inputs[readers][index] - inputs
                if self._weight is not None:
                    errors = errors @ self._weight.T
                    if readers in ours.addends and readers in theirs.addends:
                        errors += theirs.addends[readers] - ours.addends[readers]
            self._errors.add(inputs, errors, batch % 2)

    def round(self, formats: Mapping[Target, Format], couplings: Mapping[Target, Coupling]) -> dict[Target, Packed]:
        ranks, targets = self._ranks, self._readers.targets
        if (factor := self._errors.factor()) is None:
            return round_plainly(targets, formats)
        wanted = {target: self._errors.corrected(floats_of(target), factor) for target in targets}
        # Going through the columns takes time however few the rows are, so a matrix is cut only if ranks would idle.
        bands = {target: -(-target.shape[0] // BAND) for target in targets}
        pieces = {target: range(min(bands[target], -(-ranks.size // len(targets)))) for target in targets}
        tensors: dict[str, Tensor] = {}
        jobs = [(target, piece) for target in targets for piece in pieces[target]]
        for target, piece in ranks.own(jobs):
            start, stop = even_share(bands[target], len(pieces[target]), piece)
            coupling = couplings[target].of_bands(start, stop) if target in couplings else None
            rows = round_matrix(wanted[target][start * BAND : stop * BAND], formats[target], factor, coupling)
            tensors |= named(target, piece, rows)
        tensors = ranks.gather(tensors)
        return {target: joined(target, formats[target], tensors, pieces[target]) for target in targets}


class _ExpertsFit:
    """Of a layer's stacks. Every rank gets all tokens, and fits its share of the experts, one at a time."""

    def __init__(self, readers: Readers, ranks: Ranks) -> None:
        self._readers, self._ranks, self._tensors = readers, ranks, dict[str, Tensor]()

    def add(self, ours: _Look, theirs: _Look, batch: int) -> None:
        calls, exact = ours.inputs[self._readers], theirs.inputs[self._readers]
        for call, routing in enumerate(calls):
            tokens = routing.tokens(exact[call] if len(exact) == len(calls) else None, batch % 2)
            self._tensors |= {f"{batch} {call} {field}": each for field, each in enumerate(tokens)}

    def round(self, formats: Mapping[Target, Format], _: Any) -> dict[Target, Packed]:
        ranks, targets = self._ranks, self._readers.targets
        if (routed := self._all_tokens()) is None:
            return round_plainly(targets, formats)
        experts, tensors = range(targets[0].experts), dict[str, Tensor]()
        busiest_first = sorted(experts, key=lambda index: -int((routed.chosen == index).sum()))
        for index in ranks.own(busiest_first):
            for target, rows in self._round_expert(Expert(self._readers.layers[0], index), routed, formats):
                tensors |= named(target, index, rows)
        tensors = ranks.gather(tensors)
        return {target: joined(target, formats[target], tensors, experts) for target in targets}

    def _all_tokens(self) -> RoutedTokens | None:
        """In the order of the batches, whichever ranks had them."""
        tensors, self._tensors, fields = self._ranks.gather(self._tensors), {}, len(RoutedTokens._fields)
        ordered = [tensors[key] for key in sorted(tensors, key=lambda key: [*map(int, key.split())])]
        calls = [RoutedTokens(*ordered[start : start + fields]) for start in range(0, len(ordered), fields)]
        return RoutedTokens.joined(calls) if calls else None

    def _round_expert(
        self, expert: Expert, routed: RoutedTokens, formats: Mapping[Target, Format]
    ) -> Iterator[tuple[Target, Packed]]:
        targets, sample = {each.attribute: each for each in self._readers.targets}, routed.of(expert.index)
        inputs, exact, halves = (each[sample.tokens] for each in (routed.inputs, routed.exact, routed.halves))
        for attribute in (expert.first, expert.last):
            weight, packed = expert.matrix(attribute).detach().float(), None
            if (target := targets.get(attribute)) is not None:
                errors = Regression(target.name, weight.shape[1], weight.device)
                for half in (0, 1):
                    own = halves == half
                    errors.add(rows := inputs[own], exact[own] - rows, half, sample.weights[own])
                yield target, (packed := _rounded(weight, formats[target], errors))
            if attribute == expert.first:
                ours = inputs @ weight.T if packed is None else PackedMatrix(packed).multiply(inputs, None)
                inputs, exact = expert.activate(ours), expert.activate(exact @ weight.T)


def _rounded(weight: Tensor, format: Format, errors: Regression) -> Packed:
    if (factor := errors.factor()) is None:
        return kernels.quantize(weight, format)
    return round_matrix(errors.corrected(weight, factor), format, factor)
