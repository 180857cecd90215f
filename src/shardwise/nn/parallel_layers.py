"""Tensor-parallel layers. Each is mixed into the class of a model's own layer, which keeps its names and parameters."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardwise.comm import Group
from shardwise.comm.functional import add_up_copies, fork, has_copies, join, own, total
from shardwise.layout import Cut
from shardwise.nn import _linear
from shardwise.nn.cross_entropy import check_tokens
from shardwise.nn.logits import SplitLogits


class Entry:
    """Forks an input once for all the column layers that read it, so that its gradient takes one all-reduce."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._last: tuple[Tensor, int, Tensor] | None = None

    def __call__(self, input: Tensor) -> Tensor:
        return self._forked(input) if input.requires_grad and torch.is_grad_enabled() else input

    @torch.compiler.disable
    def _forked(self, input: Tensor) -> Tensor:
        if self._last is None or self._last[0] is not input or self._last[1] != input._version:
            self._last = input, input._version, fork(input, self._group.all_reduce)
        return self._last[2]

    def forget(self) -> None:
        self._last = None


@dataclass
class Share:
    """What a layer knows of its split."""

    group: Group
    cut: Cut  # of the weight
    transposed: bool = False
    entry: Entry | None = None
    idle_width: int | None = None  # on a rank with no head of its own: the features that the module's code expects
    whole: bool = False  # a column layer's output, or a row layer's input, has all features

    @functools.cached_property
    def copied(self) -> bool:
        return has_copies(self.cut, self.group.size)

    @functools.cached_property
    def span(self) -> tuple[int, int]:
        """The first token of this rank's vocabulary, and the one after its last."""
        return self.cut.spans(self.group.size, self.group.rank)[0][:2]

    def enter(self, input: Tensor) -> Tensor:
        return fork(input, self.group.all_reduce) if self.entry is None else self.entry(input)


class _Projection(nn.Module):
    share: Share
    weight: Tensor
    bias: Tensor | None

    def product(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        multiply = _linear.linear if isinstance(self, _linear.Linear) else functional.linear
        return multiply(input, weight.T if self.share.transposed else weight, bias)


class ColumnParallel(_Projection):
    """Computes this rank's output features."""

    def forward(self, input: Tensor) -> Tensor:
        share, weight, bias = self.share, self.weight, self.bias
        if share.copied:
            add_up = functools.partial(add_up_copies, share.cut, share.group)
            weight = fork(weight, functools.partial(add_up, share.cut.dim))
            bias = None if bias is None else fork(bias, functools.partial(add_up, 0))
        output = self.product(share.enter(input), weight, bias)
        if share.idle_width is not None:
            return functional.pad(output, (0, share.idle_width - output.shape[-1]))
        return join(output, share.cut, share.group) if share.whole else output


class RowParallel(_Projection):
    """Takes this rank's input features, and adds up the ranks' products. The bias is whole, and added once."""

    def forward(self, input: Tensor) -> Tensor:
        share = self.share
        if share.idle_width is not None:
            input = input[..., :0]
        elif share.whole:
            input = own(input, share.cut, share.group)
        output = total(self.product(input, self.weight, None), share.group.all_reduce)
        return output if self.bias is None else output + self.bias.to(output.dtype)


class VocabularyParallel(nn.Module):
    """An embedding that looks up this rank's tokens, and adds up the ranks' rows."""

    share: Share

    def forward(self, input: Tensor) -> Tensor:
        start, stop = self.share.span
        check_tokens(input, self.share.cut.size)
        foreign = (input < start) | (input >= stop)
        rows = super().forward((input - start).masked_fill_(foreign, 0))
        return total(rows.masked_fill(foreign.unsqueeze(-1), 0), self.share.group.all_reduce)


class OutputParallel(_Projection):
    """Computes the logits of this rank's tokens. Those that may be meant for a loss stay apart until they are read."""

    expects_loss = False  # set for one call, when the model is given labels

    def local_logits(self, input: Tensor) -> Tensor:
        start, stop = self.share.span
        return self.product(self.share.enter(input), self.weight, self.bias)[..., : stop - start]

    def forward(self, input: Tensor) -> Tensor:
        return self._logits(self.local_logits(input))

    @torch.compiler.disable
    def _logits(self, local: Tensor) -> Tensor:
        lazy, self.expects_loss = self.expects_loss or local.requires_grad, False
        return (SplitLogits.of if lazy else join)(local, self.share.cut, self.share.group)


class HeadParallel(nn.Module):
    """A whole module, such as a norm, that sees only this rank's heads. Its gradients are added up over the ranks."""

    group: Group

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        held = dict(self._parameters)
        for name, param in held.items():
            self._parameters[name] = None if param is None else fork(param, self.group.all_reduce)
        try:
            return super().forward(*args, **kwargs)
        finally:
            self._parameters.update(held)


@functools.cache
def _mixed(layer: type, original: type) -> type:
    return type(layer.__name__ + original.__name__, (layer, original), {"__module__": __name__})


def own_class(module: nn.Module) -> type:
    """The class that it had before any `become`."""
    kind: type = type(module)
    while kind.__module__ == __name__:
        kind = kind.__bases__[-1]
    return kind


def become(module: nn.Module, layer: type, **attributes: Any) -> None:
    if not isinstance(module, layer):  # blocks may share a module
        module.__class__ = _mixed(layer, type(module))  # type: ignore[arg-type]
    vars(module).update(attributes)
