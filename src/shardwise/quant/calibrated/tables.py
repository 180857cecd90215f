"""The embedding and the output layer, which are much of a small model and have a row for each token.

An error in a row of the output layer meets that layer's inputs, and one in a row of the embedding meets the gradient
at its output. Which tokens other text will have is not known, so all rows share the Hessian of those vectors.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from shardwise.formats import Format, Packed
from shardwise.layout import even_share
from shardwise.quant.calibrated.batches import InputBatch
from shardwise.quant.calibrated.damage.gradients import Pass
from shardwise.quant.calibrated.damage.hessians import Factor, vectors
from shardwise.quant.calibrated.dataflow import input_of
from shardwise.quant.calibrated.rounding import round_matrix, rounding_errors
from shardwise.quant.calibrated.streaming import Ranks, joined, named
from shardwise.quant.targets import Target

_SAMPLED_ROWS = 128


class TableSamples:
    """A probe for the vectors that a table's errors meet, each scaled by how much the loss feels it."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._vectors: dict[str, Tensor] = {}  # by batch and call

    def clear(self) -> None:
        self._vectors.clear()

    def watch(self, now: Pass, layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(output := forward(*args, **kwargs), Tensor):
            return output
        output = output if output.requires_grad else output + now.anchor.to(output)
        if now.index is not None and output.requires_grad:
            inputs = None if isinstance(layer, nn.Embedding) else vectors(input_of(args, kwargs), now.batch)
            output.register_hook(partial(self._add, now.batch, now.index, inputs))
        return output

    def _add(self, batch: InputBatch, index: int, inputs: Tensor | None, gradient: Tensor) -> None:
        if inputs is None:
            found = vectors(gradient, batch)
        else:
            found = inputs * vectors(gradient.norm(dim=-1, keepdim=True), batch)
        call = sum(key.startswith(f"{index} ") for key in self._vectors)
        self._vectors[f"{index} {call}"] = found

    def gathered(self, ranks: Ranks) -> list[Tensor]:
        """Collective. They come in the same order on any number of ranks."""
        found, self._vectors = ranks.gather(self._vectors), {}
        return [found[key] for key in sorted(found) if len(found[key])]


class TableSensitivity(NamedTuple):
    curvature: float
    columns: Tensor  # the KL that a squared error in each column causes, if every row has it
    factor: Factor

    def damages(self, target: Target, formats: Sequence[Format]) -> list[float]:
        weight = target.as_matrix(target.param.detach())
        sample = weight[:: max(1, len(weight) // _SAMPLED_ROWS)].float()
        return [float(rounding_errors(sample, format, self.columns).mean()) for format in formats]


def round_table(target: Target, format: Format, factor: Factor, ranks: Ranks) -> Packed:
    """Collective. The ranks share the rows."""
    pieces = range(min(ranks.size, target.shape[0]))
    tensors: dict[str, Tensor] = {}
    for piece in ranks.own(pieces):
        start, stop = even_share(target.shape[0], len(pieces), piece)
        tensors |= named(
            target, piece, round_matrix(target.as_matrix(target.param.detach())[start:stop], format, factor)
        )
    return joined(target, format, ranks.gather(tensors), pieces)
