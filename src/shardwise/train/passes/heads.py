"""`fused_loss`: has a model's output layers give lazy logits."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.comm import Group
from shardwise.nn.fused_loss import LogitRule
from shardwise.nn.lazy_head import HeadCall, HeadOutput
from shardwise.nn.logits import LazyLogits
from shardwise.nn.modes import is_plain_pass
from shardwise.nn.parallel_layers import ColumnParallel, OutputParallel, own_class
from shardwise.parallel.cuts import using_cuts
from shardwise.parallel.overrides import Override


class LazyHeads:
    def __init__(self, model: nn.Module, sequence: Group | None) -> None:
        self._sequence = sequence
        self._calls: weakref.WeakSet[HeadCall] = weakref.WeakSet()  # those whose logits may yet be read
        self.overrides = [Override(head, "forward", self._forward_of(head)) for head in dict.fromkeys(_heads(model))]

    def freeze(self) -> None:
        for call in list(self._calls):
            call.freeze()

    def _forward_of(self, head: Any) -> Callable[..., Tensor]:
        def forward(plain: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
            # One token a row is a step of generation, which reads its logits.
            if is_plain_pass() or type(input) is not Tensor or input.dim() < 2 or input.shape[-2] < 2:
                return plain(input)
            share = vars(head).get("share")
            with using_cuts(head):
                weight, bias = head.weight, head.bias
            if not torch.is_grad_enabled():  # or a later read would record a gradient
                input, weight, bias = input.detach(), weight.detach(), None if bias is None else bias.detach()
            call = HeadCall(input, weight, bias, share, self._sequence)
            self._calls.add(call)
            rule = LogitRule(len(call.weight) if share is None else share.cut.size)
            return LazyLogits.of(HeadOutput(input, call, rule, call.dtype))

        return forward


def _heads(model: nn.Module) -> Iterator[nn.Module]:
    """Those that are a plain product, whole or split by vocabulary."""
    for module in model.modules():
        getter = getattr(type(module), "get_output_embeddings", None)
        named = module.get_output_embeddings() if getter else dict(module.named_children()).get("lm_head")  # type: ignore[operator]
        for head in getattr(named, "modules_to_save", {"": named}).values():  # PEFT trains copies
            is_split = isinstance(head, OutputParallel | ColumnParallel) and len(head.share.cut.parts) == 1
            if isinstance(head, nn.Linear) and "forward" not in vars(head):
                is_whole = "share" not in vars(head)
                if own_class(head).forward is nn.Linear.forward and (is_split or is_whole):  # type: ignore[attr-defined]
                    yield head
