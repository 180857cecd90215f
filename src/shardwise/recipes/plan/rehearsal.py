"""Runs one micro-batch of `shardwise train` on fake tensors, which have shapes and no values."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardwise.data.batches import Batch
from shardwise.formats import Packed
from shardwise.nn import fused_loss as loss
from shardwise.nn import packed_base
from shardwise.recipes.language_model import LanguageModel
from shardwise.recipes.plan.ledger import Allocation, Ledger
from shardwise.recipes.plan.share import Share
from shardwise.torch_internals import in_backward

_MOST_CHUNKS = 32


@dataclass(frozen=True)
class Rehearsal:
    events: Sequence[tuple[Allocation, int]]
    forward_events: int  # how many of them come before the backward pass
    operations: int
    tensor_traffic: int  # bytes that this rank sends to the others of its tensor-parallel group


def rehearse(share: Share, rows: int, seq_len: int, recompute: bool, on_gpu: bool) -> Rehearsal:
    model: Any = share.model.train()
    ledger = share.group.counter.ledger = Ledger()
    share.group.counter.sent = 0
    with ExitStack() as stack:
        if recompute:
            model.activation_checkpointing_enable(activation_checkpointing_kwargs={"use_reentrant": False})
            stack.callback(_stop_recomputing, model)
        _shorten_loops(rows * seq_len, torch.device("cuda" if on_gpu else "cpu"), stack)
        if on_gpu:
            _take_gpu_kernels(stack)
        for kind in share.kinds:
            _Runner(ledger).attach(kind, stack)
        _drop_gradients_by_unit(share, ledger, stack)
        stack.enter_context(share.fake_mode)
        tokens = torch.empty(rows * seq_len, dtype=torch.long)
        with ledger:
            language_model = _Unprobed(model, model, tokens.device)
            total = language_model.loss(Batch(tokens.view(rows, seq_len), None, tokens, tokens))
            forward_events = len(ledger.events)
            total.backward()
    return Rehearsal(list(ledger.events), forward_events, ledger.operations, share.group.counter.sent)


def _shorten_loops(tokens: int, device: torch.device, stack: ExitStack) -> None:
    """The loss takes the chunks that it would on `device`, up to a number, and a packed weight unpacks in one go."""
    usual_chunk = loss.chunk_tokens

    def chunk_tokens(width: int, _: torch.device) -> int:
        return max(usual_chunk(width, device), tokens // _MOST_CHUNKS)

    def dequantize(weight: Packed, dtype: torch.dtype) -> Tensor:
        return torch.empty(weight.shape, dtype=dtype)

    stack.enter_context(patch.object(loss, "chunk_tokens", chunk_tokens))
    stack.enter_context(patch.object(packed_base, "dequantize", dequantize))


def _stop_recomputing(model: Any) -> None:
    model.activation_checkpointing_disable()
    model.disable_input_require_grads()


class _Unprobed(LanguageModel):
    """Its probes need values. Their outcomes change little: the soft cap takes one more chunk of logits."""

    def __init__(self, module: Any, call: Callable[..., Any], device: torch.device) -> None:
        self._cap = getattr(module.config.get_text_config(), "final_logit_softcapping", None)
        super().__init__(module, call, device)

    def _measure_rule(self) -> loss.LogitRule:
        width = self.plain.config.get_text_config().vocab_size if self._head is None else self._head.out_features
        return loss.LogitRule(width, cap=self._cap)

    def _keeps_documents_apart(self, seq_len: int) -> bool:
        return True


class _Runner:
    """Runs or skips each of some blocks that are built alike."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._other_outputs: tuple[Any, ...] | None = None

    def attach(self, kind: dict[nn.Module, int], stack: ExitStack) -> None:
        for block, repeats in kind.items():
            vars(block)["forward"] = functools.partial(self._run, block.forward, repeats) if repeats else self._skip
            stack.callback(vars(block).pop, "forward")

    def _run(self, forward: Callable[..., Any], repeats: int, *args: Any, **kwargs: Any) -> Any:
        ledger = self._ledger
        if in_backward():  # it is being recomputed
            return forward(*args, **kwargs)
        start, ledger.repeats = len(ledger.events), repeats
        output = forward(*args, **kwargs)
        for allocation in ledger.made_since(start):
            allocation.copies = repeats
        ledger.repeats = 1
        hidden, self._other_outputs = (output, None) if isinstance(output, Tensor) else (output[0], (*output[1:],))
        if hidden.requires_grad:
            hidden.register_hook(lambda _: setattr(ledger, "repeats", repeats))
        return output

    def _skip(self, *args: Any, **kwargs: Any) -> Any:
        hidden = (*args, *kwargs.values())[0]
        return hidden if self._other_outputs is None else (hidden, *self._other_outputs)


def _take_gpu_kernels(stack: ExitStack) -> None:
    """Fake tensors take the CPU's paths. A GPU's attention fuses its dropout, and its dropout keeps a mask of bytes.

    A function mode would not do: it is off in the backward pass, where blocks are recomputed.
    """
    usual_attention = functional.scaled_dot_product_attention

    def attention(*args: Any, dropout_p: float = 0.0, **kwargs: Any) -> Tensor:
        return usual_attention(*args, **kwargs)

    def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        return torch.native_dropout(input, p, True)[0] if training and p else input

    stack.enter_context(patch.multiple(functional, scaled_dot_product_attention=attention, dropout=dropout))


def _drop_gradients_by_unit(share: Share, ledger: Ledger, stack: ExitStack) -> None:
    """As the engine does once it has reduced them."""

    def arrive(members: list[nn.Parameter], param: nn.Parameter) -> None:
        assert param.grad is not None
        ledger.mark_gradient(param.grad)
        if all(member.grad is not None for member in members):
            drop(members)

    def drop(members: list[nn.Parameter]) -> None:
        for member in members:
            member.grad = None

    for unit in share.units:
        members = [param for weight in unit.weights if weight.trained for param in share.ties[id(weight)]]
        stack.callback(drop, members)
        for member in members:
            stack.callback(member.register_post_accumulate_grad_hook(functools.partial(arrive, members)).remove)
