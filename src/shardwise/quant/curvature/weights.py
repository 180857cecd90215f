"""The weights that curvature is measured over, and who holds them: one process here, an engine in `train/`."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from shardwise.errors import ModelError, UsageError
from shardwise.layout import Box, Piece, Shape
from shardwise.parallel.cuts import HasCut
from shardwise.parallel.tensor_parallel import is_split


@dataclass(frozen=True, eq=False)
class LogicalParam:
    """A parameter. A rank computes with its `pieces` of the logical tensor: all of it, unless it is tensor-parallel."""

    name: str
    param: Tensor
    logical_shape: Shape
    pieces: Sequence[Piece]
    spread: int = 1  # the ranks with batches of their own that divide it between them, as they do experts

    def local_of(self, logical: Tensor) -> Tensor:
        if self.logical_shape == self.param.shape and all(piece.logical == piece.local for piece in self.pieces):
            return logical
        local = logical.new_zeros(self.param.shape)
        for piece in self.pieces:
            local[piece.local.slices] = logical[piece.logical.slices]
        return local

    def dot(self, left: Tensor, right: Tensor) -> Tensor:
        """This rank's share of the logical tensors' inner product: no replica, and no padding."""
        total = left.new_zeros((), dtype=torch.float64)
        for box in (piece.local.slices for piece in self.pieces if piece.primary):
            total += torch.dot(left[box].reshape(-1), right[box].reshape(-1).to(left.dtype))
        return total


class Holder:
    """The weights of a plain model. An engine's holder overrides what involves other ranks."""

    data_rank = 0

    def __init__(self, model: nn.Module) -> None:
        self._names = {id(param): name for name, param in model.named_parameters()}
        self._weights: dict[int, LogicalParam] = {}

    def weights_of(self, block: nn.Module) -> list[LogicalParam]:
        """Those that are not frozen. Blocks that share a parameter get the same object for it."""
        params = [param for param in block.parameters() if param.requires_grad]
        for param in params:
            if id(param) not in self._weights:
                self._weights[id(param)] = _checked(self._describe(param))
        return [self._weights[id(param)] for param in params]

    def _describe(self, param: Tensor) -> LogicalParam:
        shape = () if nn.parameter.is_lazy(param) else tuple(param.shape)
        return LogicalParam(self._names[id(param)], param, shape, [Piece(Box.whole(shape), Box.whole(shape))])

    def together(self, label: str) -> AbstractContextManager[None]:
        """A failure in this block is raised on all ranks."""
        return nullcontext()

    def agree(self, label: str) -> None:
        """Raises unless all ranks give this label."""

    def saving(self) -> AbstractContextManager[None]:
        """Around a backward pass that builds a graph, which saves weights as a forward pass does."""
        return nullcontext()

    def average(self, vector: Tensor, parts: Mapping[LogicalParam, Tensor]) -> None:
        """In place, from this rank's terms of a gradient to the batch's. `parts` lie back to back in `vector`."""

    def squared_length(self, weight: LogicalParam, gradient: Tensor) -> Tensor:
        """This rank's share, for `reduce`, of that of its own batch's gradient."""
        return weight.dot(gradient, gradient)

    def reduce(self, shares: Tensor) -> Tensor:
        """The sum over the tensor ranks of the mean over the others. All ranks get the same bits."""
        return shares


def _checked(weight: LogicalParam) -> LogicalParam:
    if nn.parameter.is_lazy(weight.param) or weight.param.is_meta:
        raise ModelError(f"{weight.name} has no values yet. Load the weights, or run a lazy module once, first.")
    if weight.param.is_complex():
        raise ModelError(f"{weight.name} is complex, and curvature is for real weights. Freeze it, or leave it out.")
    return weight


def refuse_sharded(model: nn.Module, remedy: str) -> None:
    """For a model taken out of its engine, whose parameters are only this rank's part."""
    if any(isinstance(param, HasCut) for param in model.parameters()) or is_split(model):
        raise UsageError(f"This model's weights are divided among the ranks of an engine. {remedy}")
