"""Tensor-parallel layers. Each is mixed into the class of a model's own layer, which keeps its names and parameters."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardwise.comm import Group
from shardwise.comm.functional import all_gather, all_reduce, copy_to_group, scatter
from shardwise.layout import Cut, Part
from shardwise.nn import _linear
from shardwise.nn.cross_entropy import check_tokens
from shardwise.nn.logits import LazyLogits, SplitVocabulary
from shardwise.torch_internals import parameters_of, version_of


class RegionInput:
    """One copy of an input for all the column layers that read it, so that its gradient takes one all-reduce."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._last: tuple[Tensor, int, Tensor] | None = None

    def __call__(self, input: Tensor) -> Tensor:
        if not input.requires_grad or not torch.is_grad_enabled():
            return input
        version = 0 if torch.compiler.is_compiling() else version_of(input)  # the compiler follows edits itself
        if self._last is None or self._last[0] is not input or self._last[1] != version:
            self._last = input, version, copy_to_group(input, self._group)
        return self._last[2]

    def forget(self) -> None:
        self._last = None


@dataclass
class LayerSplit:
    """What a layer knows of its split."""

    group: Group
    cut: Cut  # of the weight
    transposed: bool = False
    entry: RegionInput | None = None
    idle_width: int | None = None  # on a rank with no head of its own: the features that the module's code expects
    whole: bool = False  # a column layer's output, or a row layer's input, has all features

    def __post_init__(self) -> None:
        spans = [self.cut.spans(self.group.size, rank) for rank in range(self.group.size)]
        # Whether several ranks hold one stretch, as when there are fewer KV heads than ranks.
        self.copied = not all(primary for theirs in spans for _, _, primary in theirs)
        self.span = spans[self.group.rank][0][:2]  # of a vocabulary: this rank's first token, and the end

    def enter(self, input: Tensor) -> Tensor:
        return copy_to_group(input, self.group) if self.entry is None else self.entry(input)


class _Copies(torch.autograd.Function):
    """Adds up the gradient of each shared stretch over the ranks that hold it: each saw only its own queries."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, share: LayerSplit, dim: int) -> Tensor:
        ctx.share, ctx.dim = share, dim
        return local.view_as(local)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cut, group, places, length, base = ctx.share.cut, ctx.share.group, [], 0, 0
        for part, (start, offset, size, _) in zip(cut.parts, cut.stretches(group.size, group.rank), strict=True):
            if part.shared:
                places.append(
                    (slice(length + start - base, length + start - base + size), slice(offset, offset + size))
                )
                length += part.size
            base += part.size
        rows = grad.clone(memory_format=torch.contiguous_format).movedim(ctx.dim, 0)
        sums = rows.new_zeros(length, *rows.shape[1:])
        for shared, own in places:
            sums[shared] = rows[own]
        sums = all_reduce(sums, group)
        for shared, own in places:
            rows[own] = sums[shared]
        return rows.movedim(0, ctx.dim), None, None


class _Projection(nn.Module):
    share: LayerSplit
    weight: Tensor
    bias: Tensor | None

    def product(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        multiply = _linear.linear if isinstance(self, _linear.Linear) else functional.linear
        return multiply(input, weight.T if self.share.transposed else weight, bias)


class ColumnParallel(_Projection):
    """Computes this rank's output features."""

    def forward(self, input: Tensor) -> Tensor:
        share, weight, bias = self.share, self.weight, self.bias
        if share.copied and torch.is_grad_enabled():
            weight = _Copies.apply(weight, share, share.cut.dim)
            bias = None if bias is None else _Copies.apply(bias, share, 0)
        output = self.product(share.enter(input), weight, bias)
        if share.idle_width is not None:
            return functional.pad(output, (0, share.idle_width - output.shape[-1]))
        return all_gather(output, share.cut, share.group) if share.whole else output


class RowParallel(_Projection):
    """Takes this rank's input features, and adds up the ranks' products. The bias is whole, and added once."""

    def forward(self, input: Tensor) -> Tensor:
        share = self.share
        if share.idle_width is not None:
            input = input[..., :0]
        elif share.whole:
            input = scatter(input, share.cut, share.group)
        output = all_reduce(self.product(input, self.weight, None), share.group)
        return output if self.bias is None else output + self.bias.to(output.dtype)


class VocabularyParallel(nn.Module):
    """An embedding that looks up this rank's tokens, and adds up the ranks' rows."""

    share: LayerSplit

    def forward(self, input: Tensor) -> Tensor:
        start, stop = self.share.span
        check_tokens(input, self.share.cut.size)
        foreign = (input < start) | (input >= stop)
        rows = super().forward((input - start).masked_fill_(foreign, 0))
        return all_reduce(rows.masked_fill(foreign.unsqueeze(-1), 0), self.share.group)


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
        source = SplitVocabulary(local, self.share.cut, self.share.group)
        return LazyLogits.of(source) if lazy else source.whole()


class HeadParallel(nn.Module):
    """A whole module, such as a norm, that sees only this rank's heads. Its gradients are added up over the ranks."""

    group: Group

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        held = dict(parameters_of(self))
        for name, param in held.items():
            parameters_of(self)[name] = None if param is None else copy_to_group(param, self.group)
        try:
            return super().forward(*args, **kwargs)
        finally:
            parameters_of(self).update(held)


class WidthParallel(nn.Module):
    """A whole norm across all heads, which is given this rank's heads and returns them."""

    group: Group
    part: Part

    def forward(self, input: Tensor) -> Tensor:
        start, stop, primary = self.part.span(self.group.size, self.group.rank)
        # Of replicated heads one copy counts, and gets the whole gradient. An idle rank's stand-in counts for nothing.
        placed = functional.pad(input[..., : stop - start] * primary, (start, self.part.size - stop))
        output = super().forward(copy_to_group(all_reduce(placed, self.group), self.group))
        return functional.pad(output[..., start:stop], (0, input.shape[-1] - (stop - start)))


def share_outputs(count: int, group: Group, _: nn.Module, args: Any, output: Tensor) -> Tensor:
    """A forward hook. Each rank's heads give only their part of the gradient of the last `count` outputs."""
    if not output.requires_grad:
        return output
    return torch.cat([output[..., :-count], copy_to_group(output[..., -count:], group)], -1)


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
