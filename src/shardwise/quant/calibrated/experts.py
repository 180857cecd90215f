"""Stacked experts one at a time: the tokens that each gets, and what it computes from them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise.policy.stacks import between_products, is_routed, stacks_of
from shardwise.quant.calibrated.batches import InputBatch

_BORROWED = 0.25  # the weight of a token that went to other experts, where an expert's own have 1 on average


class Routing(NamedTuple):
    """One call of a layer's experts."""

    hidden: Tensor  # [rows, width]
    places: Tensor  # [tokens]: their rows
    chosen: Tensor  # [tokens, choices]
    gates: Tensor  # [tokens, choices]: the weight of each expert's output
    is_real: Tensor  # [tokens]: it is no padding

    @staticmethod
    def of(layer: Any, batch: InputBatch, args: Sequence[Any], kwargs: dict[str, Any]) -> Routing:
        hidden, *given = (each for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
        hidden = hidden.flatten(0, -2)
        if is_routed(layer):
            (chosen,), (gates,) = ([each for each in given if each.is_floating_point() == kind] for kind in (0, 1))
            positions = places = torch.arange(length := len(hidden), device=hidden.device)
        else:  # each expert has a row for each token, which is zero unless it was chosen, and scaled by its gate
            length = len(hidden) // len(layer.down_proj)
            positions, chosen = hidden.ne(0).any(1).view(-1, length).T.nonzero(as_tuple=True)
            places, gates = chosen * length + positions, hidden.new_ones(len(chosen))
        real = batch.real(torch.Size([length]))
        is_real = torch.ones_like(places, dtype=torch.bool) if real is None else real.to(places.device)[positions]
        choices = chosen.shape[-1] if is_routed(layer) else 1
        return Routing(hidden, places, chosen.reshape(-1, choices), gates.reshape(-1, choices), is_real)

    def tokens(self, exact: Routing | None = None, half: int = 0) -> RoutedTokens:
        """`exact` is the same call in the float model."""
        places = self.places[self.is_real]
        inputs = aims = self.hidden[places].float()
        if exact is not None and exact.hidden.shape == self.hidden.shape:
            aims = exact.hidden[places].float()
            aims = aims.where(aims.ne(0).any(1, keepdim=True), inputs)  # the float model chose another expert
        gates = self.gates[self.is_real].float().abs()
        return RoutedTokens(inputs, aims, self.chosen[self.is_real], gates, torch.full_like(places, half))


class RoutedTokens(NamedTuple):
    """Without padding. They take far less memory than a Hessian for each expert would."""

    inputs: Tensor  # [tokens, width] in float32
    exact: Tensor  # the float model's
    chosen: Tensor
    gates: Tensor
    halves: Tensor  # [tokens]: 0 or 1

    @staticmethod
    def joined(parts: Sequence[RoutedTokens]) -> RoutedTokens:
        return RoutedTokens(*map(torch.cat, zip(*parts, strict=True)))

    def of(self, expert: int) -> Sample:
        """An expert's error counts as much as its gate, so that is a token's weight.

        One with fewer tokens than inputs borrows the rest from the others, for they share the strongest directions. So
        an expert that gets none is still rounded for inputs of the kind that it may meet.
        """
        tokens, slots = (is_own := self.chosen == expert).nonzero(as_tuple=True)
        others = (~is_own.any(1)).nonzero()[:, 0]
        count = min(len(others), max(0, self.inputs.shape[1] - len(tokens)))
        borrowed = others[torch.arange(count, device=others.device) * len(others) // max(1, count)]
        own = self.gates[tokens, slots]
        weights = torch.cat([(own / own.square().mean().sqrt()).nan_to_num(1), own.new_full((count,), _BORROWED)])
        return Sample(torch.cat([tokens, borrowed]), slots, weights[:, None])


class Sample(NamedTuple):
    """The tokens that an expert is calibrated on. Its own come first."""

    tokens: Tensor
    slots: Tensor  # of its own: which of the token's choices it is
    weights: Tensor  # [tokens, 1]


class Expert:
    """It computes `finish(activate(inputs @ matrix(first).T) @ matrix(last).T)`."""

    def __init__(self, layer: nn.Module, index: int) -> None:
        self._layer: Any = layer
        self.index, self._transposed = index, stacks_of(layer)
        self.first, self.last = self._transposed

    def matrix(self, attribute: str) -> Tensor:
        """[outputs, inputs]"""
        stored = getattr(self._layer, attribute)[self.index]
        return stored.T if self._transposed[attribute] else stored

    def activate(self, product: Tensor) -> Tensor:
        return between_products(self._layer, self._biased(self.first, product))

    def finish(self, product: Tensor) -> Tensor:
        output = self._biased(self.last, product)
        if vars(self._layer).get("has_post_expert_norm"):
            experts = torch.full((len(output),), self.index, device=output.device)
            return self._layer._apply_post_expert_norm(output, experts)
        return output

    def _biased(self, attribute: str, product: Tensor) -> Tensor:
        has_bias = vars(self._layer).get("has_bias")
        return product + getattr(self._layer, f"{attribute}_bias")[self.index] if has_bias else product
