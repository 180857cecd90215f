"""An output layer that computes nothing until its logits are read, or are given to a cross-entropy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardwise.comm import Group
from shardwise.comm.functional import all_gather
from shardwise.errors import UsageError
from shardwise.nn.cross_entropy import check_targets
from shardwise.nn.fused_loss import LogitRule, head_cross_entropy
from shardwise.nn.logits import PRODUCTS, QUOTIENTS, TANH, LogitSource
from shardwise.nn.parallel_layers import LayerSplit
from shardwise.torch_internals import version_of


class HeadCall:
    """A call of the layer, as it was made. With a `share` the weights are this tensor rank's."""

    def __init__(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, share: LayerSplit | None, sequence: Group | None
    ) -> None:
        kind = hidden.device.type
        self.weight, self.bias, self.share, self.sequence = weight, bias, share, sequence
        self.dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype
        self._versions = [(each, version_of(each)) for each in (hidden, weight, bias) if each is not None]
        self._is_frozen = False

    def freeze(self) -> None:
        """Before the engine changes the weights. A script may still read the logits after that."""
        if not self._is_frozen:
            self._is_frozen, self._versions = True, [*self._versions[:1], *self._edited()]
            with torch.enable_grad():
                self.weight, self.bias = self.weight.clone(), _apply(Tensor.clone, self.bias)

    def operands(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        if self._edited():
            raise UsageError(
                "With fused_loss the logits are computed when they are read, and the output layer's input or weight "
                "was edited in place before that. Read them first, as with logits.clone()."
            )
        return rows.to(self.dtype), self.weight.to(self.dtype), _apply(lambda bias: bias.to(self.dtype), self.bias)

    def _edited(self) -> list[tuple[Tensor, int]]:
        return [(each, version) for each, version in self._versions if version_of(each) != version]


@dataclass(eq=False)
class HeadOutput(LogitSource):
    """The rows are the layer's input."""

    rows: Tensor
    call: HeadCall
    rule: LogitRule
    cast: torch.dtype

    @property
    def width(self) -> int:
        return self.rule.width

    @property
    def dtype(self) -> torch.dtype:
        return self.cast

    @property
    def inputs(self) -> Sequence[Tensor | None]:
        return self.rows, self.call.weight, self.call.bias

    def whole(self) -> Tensor:
        return self._logits(*self.call.operands(self.rows))

    def backward(self, grad: Tensor) -> Sequence[Tensor | None]:
        with torch.enable_grad():
            leaves = [
                _apply(lambda each: each.detach().requires_grad_(), each) for each in self.call.operands(self.rows)
            ]
            grads = torch.autograd.grad(self._logits(*leaves), [each for each in leaves if each is not None], grad)
        return (*grads, None)[:3]

    def mapped(self, func: Any, rest: Sequence[Any], kwargs: dict[str, Any]) -> LogitSource | None:
        width, scale, cap = self.rule.width, self.rule.scale, self.rule.cap
        if func in TANH:
            return replace(self, rule=LogitRule(width, scale, 1.0)) if cap is None else None
        if func in PRODUCTS or func in QUOTIENTS:
            (number,) = (*rest, *kwargs.values())
            if not 0 < abs(number) < torch.inf:
                return None
            factor = number if func in PRODUCTS else 1 / number
            return replace(self, rule=LogitRule(width, scale * factor, cap and cap * factor))
        cast = func(torch.empty(0, dtype=self.cast, device="meta"), *rest, **kwargs).dtype
        return replace(self, cast=cast) if cast in (self.cast, torch.float32) else None

    def loss(self, target: Tensor, ignore_index: int, reduction: str, label_smoothing: float) -> Tensor | None:
        if reduction == "none" or label_smoothing or self.call.dtype == torch.float64:
            return None
        rows, share, counts = self.rows, self.call.share, target != ignore_index
        check_targets(target, counts, self.width, None if share is None else share.group)
        count = counts.sum()
        factor: Tensor | float = 1 / count.clamp(min=1) if reduction == "mean" else 1.0
        if not target.is_cpu:  # choosing the rows would make the host wait
            target, factor = target.masked_fill(~counts, 0), (counts * factor)[:, None]
        elif count < len(target):
            rows, target = rows[counts], target[counts]
        with torch.autocast(rows.device.type, enabled=False):
            loss = head_cross_entropy(
                *self.call.operands(rows), target, self.rule, factor, share, sequence=self.call.sequence
            )
        # With no token left, the mean is NaN and its gradient zero, as in torch.
        return loss + torch.where(count > 0, 0.0, torch.nan) if reduction == "mean" else loss

    def _logits(self, hidden: Any, weight: Any, bias: Tensor | None) -> Tensor:
        share, rule = self.call.share, self.rule
        with torch.autocast(hidden.device.type, enabled=False):
            logits = functional.linear(hidden if share is None else share.enter(hidden), weight, bias)
        if share is not None:
            logits = all_gather(logits[..., : share.span[1] - share.span[0]], share.cut, share.group)
        logits = logits.to(self.cast)
        if rule.cap is not None:
            return (logits * (rule.scale / rule.cap)).tanh() * rule.cap
        return logits if rule.scale == 1 else logits * rule.scale


def _apply(function: Any, tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else function(tensor)
