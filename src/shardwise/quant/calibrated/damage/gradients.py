"""How much the loss feels each output of each matrix, from the gradients of labels that the model draws itself."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardwise.errors import DataError
from shardwise.kernels.heap import trim_heap
from shardwise.policy.stacks import is_routed
from shardwise.quant.calibrated.batches import InputBatch
from shardwise.quant.calibrated.damage.hessians import BAND, band_moments, vectors
from shardwise.quant.calibrated.dataflow import input_of
from shardwise.quant.calibrated.experts import Expert, Routing
from shardwise.quant.calibrated.patching import intercepted, with_constants
from shardwise.quant.calibrated.predictions import sampled_gradients
from shardwise.quant.calibrated.streaming import ALONE, Pager, Ranks
from shardwise.quant.targets import Target


class Pass(Protocol):
    batch: InputBatch
    index: int | None  # of the batch; None while blocks run a second time
    anchor: Tensor  # a zero, whose addition makes a tensor take a gradient


class Probe(Protocol):
    """Looks at more of a matrix's layers than `Felt` does."""

    target: Target

    def clear(self) -> None: ...

    def watch(self, now: Pass, layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any: ...


class Felt:
    """Sums over the tokens, for one matrix."""

    def __init__(self, target: Target) -> None:
        zeros = partial(torch.zeros, dtype=torch.float32, device=target.param.device)
        self.rows = zeros(target.shape[0])  # the trace of each row's block of the Fisher matrix
        self.bands = zeros(0 if target.experts else -(-target.shape[0] // BAND), BAND, BAND)
        # The gradients' squared lengths, by batch and call: [tokens], or for experts [tokens, choices] with padding.
        self.tokens: dict[tuple[int, int], Tensor] = {}

    def tensors(self) -> dict[str, Tensor]:
        of_calls = {f"{batch} {call}": lengths for (batch, call), lengths in self.tokens.items()}
        return {"rows": self.rows, "bands": self.bands} | of_calls

    @staticmethod
    def of(target: Target, tensors: Mapping[str, Tensor]) -> "Felt":
        """Undoes `tensors`."""
        felt, moved = Felt(target), {key: each.to(target.param.device) for key, each in tensors.items()}
        felt.rows, felt.bands = moved.pop("rows"), moved.pop("bands")
        felt.tokens = {(int(key.split()[0]), int(key.split()[1])): each for key, each in moved.items()}
        return felt

    def begin(self, batch: int, lengths: Tensor) -> Tensor:
        self.tokens[batch, sum(own == batch for own, _ in self.tokens)] = lengths
        return lengths

    def add(self, batch: InputBatch, energies: Tensor, lengths: Tensor, gradient: Tensor) -> None:
        squares = (gradient := vectors(gradient, batch)).square()
        self.rows += energies @ squares
        self.bands += band_moments(gradient)
        lengths.copy_(squares.sum(1))

    def add_expert(self, expert: int, energies: Tensor, lengths: Tensor, places: Any, gradient: Tensor) -> None:
        squares = gradient.float().square()
        self.rows.view(-1, squares.shape[1])[expert] += energies @ squares
        lengths[places] = squares.sum(1)


def measure_gradients(
    model: nn.Module,
    blocks: Iterable[nn.Module],
    targets: Sequence[Target],
    batches: Sequence[InputBatch],
    begin: Callable[[], Callable[[], None]],
    ranks: Ranks = ALONE,
    pager: Pager | None = None,
    probes: Sequence[Probe] = (),
) -> tuple[dict[Target, Felt], int]:
    """Of the matrices that any gradient reaches, and the number of predictions. The ranks share the batches."""
    if not targets:
        return {}, 0
    own, cause = ranks.own(list(enumerate(batches))), "its outputs do not depend on them"
    for checkpointed in (list(blocks), []):  # a block that changes its arguments cannot run twice
        try:
            felt, predictions = _backward_passes(model, checkpointed, targets, probes, own, begin())
            break
        except torch.OutOfMemoryError:
            raise
        except (DataError, RuntimeError) as error:
            cause = str(error.__cause__ or error)
        for _, batch in own:
            batch.through(model)  # raises if the fault is the batch's
        if pager is not None:
            pager.pin_all(f"its blocks cannot run a second time for their gradients ({cause})")
    else:
        felt, predictions = {target: Felt(target) for target in targets}, 0
    predictions = int(ranks.sum(torch.tensor(predictions)))
    _merge(list(felt.values()), ranks)
    for target, each in felt.items():
        if not each.rows.isfinite().all():
            raise DataError(
                f"The inputs or the gradients of {target.name} are not finite. Check the calibration, or use float32."
            )
    if not (felt := {target: each for target, each in felt.items() if each.rows.any()}):
        message = "No gradient reaches this model's matrices (%s), so they all get one width."
        logging.getLogger("shardwise").warning(message, cause)
    return felt, predictions


def _merge(felt: Sequence[Felt], ranks: Ranks) -> None:
    tokens: dict[str, Tensor] = {}
    for index, each in enumerate(felt):
        ranks.sum(each.rows)
        ranks.sum(each.bands)
        tokens |= {f"{index} {batch} {call}": lengths for (batch, call), lengths in each.tokens.items()}
    for key, lengths in ranks.gather(tokens).items():
        index, batch, call = map(int, key.split())
        felt[index].tokens[batch, call] = lengths


def _backward_passes(
    model: nn.Module,
    checkpointed: Sequence[nn.Module],
    targets: Sequence[Target],
    probes: Sequence[Probe],
    batches: Sequence[tuple[int, InputBatch]],
    advance: Callable[[], None],
) -> tuple[dict[Target, Felt], int]:
    watcher, predictions = _Watcher(targets), 0
    with (
        with_constants(model),
        intercepted(watcher.targets, watcher.layer),
        intercepted(watcher.stacks, watcher.experts),
        ExitStack() as stack,
        torch.enable_grad(),
    ):
        for probe in probes:
            probe.clear()  # of passes that failed
            stack.enter_context(intercepted(probe.target.layers, partial(probe.watch, watcher)))
        for index, batch in batches:
            watcher.batch, watcher.index = batch, index
            generator = torch.Generator().manual_seed(index)  # so any number of ranks draws the same labels
            with intercepted(checkpointed, _checkpointed):
                outputs, gradients, count = sampled_gradients(model, batch, batch.through(model), generator)
            watcher.index = None  # the blocks now run a second time
            if outputs:
                torch.autograd.grad(outputs, watcher.anchor, gradients, allow_unused=True)
            del outputs, gradients
            predictions += count
            advance()
    return watcher.felt, predictions


def _checkpointed(_: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    def call(*values: Any) -> Any:
        trim_heap()  # the graph's nodes split up the gaps that each block's activations leave
        return forward(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))

    return checkpoint(call, *args, *kwargs.values(), use_reentrant=False)  # it notices changes only to these


class _Watcher:
    batch: InputBatch

    def __init__(self, targets: Sequence[Target]) -> None:
        self.felt = {target: Felt(target) for target in targets}
        self.targets = {layer: target for target in targets for layer in target.layers if not target.experts}
        self.stacks: dict[nn.Module, dict[str, Felt]] = defaultdict(dict)
        for target in targets:
            for layer in target.layers if target.experts else ():
                self.stacks[layer][target.attribute] = self.felt[target]
        self.anchor = torch.zeros((), device=targets[0].param.device, requires_grad=True)  # all gradients lead here
        self.index: int | None = None  # of the batch

    def layer(self, layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        target, input, output = self.targets[layer], input_of(args, kwargs), forward(*args, **kwargs)
        if not isinstance(output, Tensor) or output.shape != (*input.shape[:-1], target.shape[0]):
            return output
        output = output + self.anchor.to(output)
        if self.index is not None and output.requires_grad:
            energies, felt = vectors(input, self.batch).square_().sum(1), self.felt[target]
            lengths = felt.begin(self.index, torch.zeros_like(energies))
            output.register_hook(partial(felt.add, self.batch, energies, lengths))
        return output

    def experts(self, layer: Any, _: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        """In place of the layer's own forward pass, which shows none of its products."""
        routing, lengths = Routing.of(layer, self.batch, args, kwargs), {}
        if self.index is not None:
            for attribute, felt in self.stacks[layer].items():
                lengths[attribute] = felt.begin(self.index, torch.zeros_like(routing.gates, dtype=torch.float32))

        def product(expert: Expert, attribute: str, inputs: Tensor, places: tuple[Tensor, ...]) -> Tensor:
            output = inputs @ expert.matrix(attribute).T + self.anchor.to(inputs)
            if attribute in lengths and output.requires_grad:
                energies = inputs.detach().float().square().sum(1).where(routing.is_real[places[0]], 0)
                felt = self.stacks[layer][attribute]
                output.register_hook(partial(felt.add_expert, expert.index, energies, lengths[attribute], places))
            return output

        rows, outputs = [], []
        for expert in (Expert(layer, index) for index in range(len(layer.down_proj))):
            places = (routing.chosen == expert.index).nonzero(as_tuple=True)
            rows.append(routing.places[places[0]])
            hidden = expert.activate(product(expert, expert.first, routing.hidden[rows[-1]], places))
            outputs.append(expert.finish(product(expert, expert.last, hidden, places)) * routing.gates[places][:, None])
        output = torch.cat(outputs).to(routing.hidden.dtype)
        output = output.new_zeros(len(routing.hidden), output.shape[1]).index_add(0, torch.cat(rows), output)
        return output.view(*input_of(args, kwargs).shape[:-1], -1) if is_routed(layer) else output
