"""Cross-entropy through a language model's head, a chunk of tokens at a time, so that the logits never exist whole."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.comm import Group
from shardwise.comm.functional import split_tokens, sum_over_tokens
from shardwise.layout import even_share
from shardwise.nn.cross_entropy import split_cross_entropy
from shardwise.nn.parallel_layers import LayerSplit

# Logits in a chunk: enough for the matrix products to run at full speed.
CPU_CHUNK_LOGITS = 1 << 24
GPU_CHUNK_LOGITS = 1 << 27

_Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]  # of hidden, weight and bias


@dataclass(frozen=True)
class LogitRule:
    """What a model does to its head's output: keep the first `width` logits, multiply by `scale`, soft-cap at `cap`."""

    width: int
    scale: float = 1.0
    cap: float | None = None

    def apply_(self, raw: Tensor) -> Tensor:
        logits = raw[..., : self.width]
        if self.cap is not None:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)


class _Options(NamedTuple):
    rule: LogitRule
    share: LayerSplit | None
    chunk: int


def chunk_tokens(width: int, device: torch.device, share: LayerSplit | None = None) -> int:
    usual_width = -(-width // (share.group.size if share else 1))  # the ranks must cut the same chunks
    return max(1, (CPU_CHUNK_LOGITS if device.type == "cpu" else GPU_CHUNK_LOGITS) // usual_width)


def head_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    rule: LogitRule,
    factor: Tensor | float = 1.0,
    share: LayerSplit | None = None,
    chunk: int | None = None,
    second_order: bool = False,
    sequence: Group | None = None,
) -> Tensor:
    """The summed loss, in fp32. `hidden` is [tokens, features], `weight` [vocabulary, features], and `factor` one
    number or a column with one for each token.

    With a `share`, the head has only this tensor rank's tokens, and the ranks exchange three numbers a target.
    `chunk` is the most tokens at a time, by default as many as suit the device. A second derivative takes all.
    The ranks of a `sequence` group all have these tokens, and each works on its share of them.
    """
    if sequence is not None and sequence.size > 1:
        own = slice(*even_share(len(hidden), sequence.size, sequence.rank))
        factor = factor[own] if isinstance(factor, Tensor) and factor.dim() else factor
        operands = split_tokens(hidden, 0, sequence), weight, bias, targets[own]
        return sum_over_tokens(head_cross_entropy(*operands, rule, factor, share, chunk, second_order), sequence)
    device = hidden.device.type
    if share is not None:
        hidden = share.enter(hidden)
    if second_order:
        return _with_whole_logits(hidden, weight, bias, targets, _Options(rule, share, 0), factor)
    if torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
        hidden, weight, bias = hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    hidden = hidden.to(weight.dtype)
    options = _Options(rule, share, chunk or chunk_tokens(rule.width, hidden.device, share))
    return _HeadCrossEntropy.apply(hidden, weight, bias, targets, options, factor, torch.is_grad_enabled())


def _with_whole_logits(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, options: _Options, factor: Tensor | float
) -> Tensor:
    rule, share, _ = options
    first, stop = (0, rule.width) if share is None else share.span
    logits = torch.nn.functional.linear(hidden.to(weight.dtype), weight, bias)[:, : stop - first].float() * rule.scale
    if rule.cap is not None:
        logits = (logits / rule.cap).tanh() * rule.cap
    if share is None:
        losses = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    else:
        logits = logits.masked_fill(torch.arange(first, stop, device=logits.device) >= rule.width, -torch.inf)
        losses = split_cross_entropy(logits, targets, share.cut, share.group, reduction="none")
    return (losses[:, None] * factor).sum()


class _HeadCrossEntropy(torch.autograd.Function):
    """Takes the gradients while each chunk's logits are at hand, which spares a fourth matrix product.

    Not so in fp16, where they would underflow without the loss scale: that only arrives in the backward pass.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        options: _Options,
        factor: Tensor | float,
        grad_enabled: bool,
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.options, ctx.factor, at_once = options, factor, grad_enabled and weight.dtype != torch.float16
        wanted = ctx.needs_input_grad[:3] if at_once else (False, False, False)
        loss, gradients = _sweep(hidden, weight, bias, targets, options, factor, wanted)
        ctx.gradients = gradients if at_once else None
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        # Handed over, not kept, so that autograd can accumulate into them in place.
        gradients, ctx.gradients, wanted = ctx.gradients, None, ctx.needs_input_grad[:3]
        hidden, weight, bias, targets = ctx.saved_tensors
        if torch.is_grad_enabled():  # for a second derivative
            loss = _with_whole_logits(hidden, weight, bias, targets, ctx.options, ctx.factor)
            inputs = [each for each, is_wanted in zip((hidden, weight, bias), wanted, strict=True) if is_wanted]
            found = iter(torch.autograd.grad(loss, inputs, upstream, create_graph=True))
            gradients = [next(found) if is_wanted else None for is_wanted in wanted]
        elif gradients is None:
            gradients = _sweep(hidden, weight, bias, targets, ctx.options, upstream * ctx.factor, wanted)[1]
        elif not upstream.is_cpu or upstream != 1:
            for gradient in gradients:
                if gradient is not None:
                    gradient.mul_(upstream)
        return (*gradients, None, None, None, None)


def _sweep(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    options: _Options,
    factor: Tensor | float,
    wanted: tuple[bool, ...],
) -> tuple[Tensor, _Gradients]:
    """The summed loss and the `wanted` gradients."""
    rule, share, chunk = options
    first, stop = (0, rule.width) if share is None else share.span
    tokens, width = len(hidden), max(0, min(stop, rule.width) - first)
    chunks = max(1, -(-tokens // chunk))
    size = max(1, -(-tokens // chunks))
    grad_hidden = hidden.new_empty(hidden.shape) if wanted[0] else None
    grad_weight = hidden.new_empty(weight.shape) if wanted[1] else None
    grad_bias = hidden.new_zeros(len(weight), dtype=torch.float32) if wanted[2] else None
    if grad_weight is not None:
        grad_weight[width if tokens else 0 :].zero_()  # the first chunk overwrites the rest
    loss = hidden.new_zeros((), dtype=torch.float32)
    buffer, by_token = hidden.new_empty(size, width), isinstance(factor, Tensor) and factor.dim() > 0
    with torch.autocast(hidden.device.type, enabled=False):
        for start in range(0, tokens, size):
            inputs, labels = hidden[start : start + size], targets[start : start + size, None]
            raw = torch.mm(inputs, weight[:width].T, out=buffer[: len(inputs)])
            logits = rule.apply_((raw if bias is None else raw.add_(bias[:width])).float())
            slope = None if rule.cap is None or not any(wanted) else logits.div(rule.cap).square_().neg_().add_(1)
            if share is None:
                picked = logits.sub_(logits.amax(1, keepdim=True)).gather(1, labels)
                total = at_labels = logits.exp_().sum(1, keepdim=True)
            else:
                foreign = (labels < first) | (labels >= first + width)
                labels = (labels - first).masked_fill_(foreign, 0)[:, : min(1, width)]
                picked, total = _exponentiate_together(logits, labels, foreign, share)
                at_labels = total.masked_fill(foreign, 0)
            own = factor[start : start + size] if by_token else factor  # type: ignore[index]
            loss += ((total.log() - picked) * own if by_token else total.log() - picked).sum()
            if not any(wanted):
                continue
            grad = logits.scatter_add_(1, labels, -at_labels).mul_(own * rule.scale / total)
            if slope is not None:
                grad.mul_(slope)
            if grad_bias is not None:
                grad_bias[:width] += grad.sum(0)
            raw.copy_(grad)  # in fp32 these are one tensor, and nothing moves
            if grad_hidden is not None:
                torch.mm(raw, weight[:width], out=grad_hidden[start : start + size])
            if grad_weight is not None:
                grad_weight[:width].addmm_(raw.T, inputs, beta=1 if start else 0)
    grad_bias = None if grad_bias is None else grad_bias.to(hidden.dtype)
    return loss if by_token else loss * factor, (grad_hidden, grad_weight, grad_bias)


def _exponentiate_together(logits: Tensor, labels: Tensor, foreign: Tensor, share: LayerSplit) -> tuple[Tensor, Tensor]:
    """In place, less the peak over all ranks. Returns the labels' logits less that peak, and the exponentials' sum.

    A rank may have no token at all, and then `logits` and `labels` have no column.
    """
    peak = logits.amax(1, keepdim=True) if logits.shape[1] else logits.new_full(foreign.shape, -torch.inf)
    share.group.all_reduce(peak, "max")
    picked = logits.sub_(peak).gather(1, labels).sum(1, keepdim=True).masked_fill_(foreign, 0)
    sums = torch.stack([picked, logits.exp_().sum(1, keepdim=True)])
    share.group.all_reduce(sums)
    return sums[0], sums[1]
