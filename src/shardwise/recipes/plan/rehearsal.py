"""Runs one micro-batch of `shardwise train` on fake tensors, which have shapes and no values."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from shardwise.comm.functional import join_tokens, split_tokens
from shardwise.config.schema import Recompute
from shardwise.data.batches import TokenBatch
from shardwise.nn.fused_loss import LogitRule, chunk_tokens
from shardwise.nn.masks import LONGEST_DENSE, making_masks
from shardwise.parallel.sequence.arguments import BlockCall
from shardwise.parallel.sequence.attention import KEYWORD, SplitRow
from shardwise.recipes.language_model import LanguageModel
from shardwise.recipes.plan.fake_model import FakeModel
from shardwise.recipes.plan.ledger import Allocation, Ledger
from shardwise.train.passes.recompute import recomputed

_MOST_CHUNKS = 32


@dataclass(frozen=True)
class Rehearsal:
    events: Sequence[tuple[Allocation, int]]
    forward_events: int  # how many of them come before the backward pass
    operations: int
    sent: Counter[str]  # bytes that this rank sends to the others along each axis


def rehearse(model: FakeModel, rows: int, seq_len: int, recompute: Recompute) -> Rehearsal:
    module, ledger, device = model.module.train(), Ledger(), model.mesh.device
    model.mesh.on_send = ledger.note_sent
    kernels = _GpuKernels if device.type == "cuda" else nullcontext
    with ExitStack() as stack:
        for kind in model.kinds:
            _Runner(ledger, recompute, kernels).attach(kind, stack)
        for block in model.blocks.values() if model.sequence.group.size > 1 else ():
            vars(block)["forward"] = functools.partial(_on_own_tokens, model, seq_len, block, vars(block)["forward"])
        for members in model.trained:
            _drop_gradients_together(members, ledger, stack)
        if seq_len > LONGEST_DENSE:  # without values, the bounds of documents cannot be found
            stack.enter_context(making_masks(lambda *_, **__: None))
        stack.enter_context(model.fake_mode)
        tokens = torch.empty(rows * seq_len, dtype=torch.long)
        with ledger:
            language_model = _Unprobed(module, module, tokens.device)
            language_model.sequence = model.sequence.group
            language_model.chunk_as_on(device, len(tokens))
            with kernels():
                loss = language_model.loss(TokenBatch(tokens.view(rows, seq_len), None, tokens, tokens))
            forward_events = len(ledger.events)
            loss.backward()
    return Rehearsal(list(ledger.events), forward_events, ledger.operations, ledger.sent)


def _on_own_tokens(model: FakeModel, length: int, block: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A fake tensor cannot stand for the whole row, so it goes from block to block with the shape that it has."""
    call, group = BlockCall(BlockCall.names_of(block), args, kwargs), model.sequence.group
    hidden, is_whole = call.hidden, call.hidden.shape[1] == length
    if length < group.size or not model.sequence.may_split(block):
        whole = hidden if is_whole else join_tokens(hidden, length, 1, group)
        args, kwargs = call.mapped(whole, lambda each, _: each, lambda each: each)
        return forward(*args, **kwargs)
    own = split_tokens(hidden, 1, group) if is_whole else hidden
    args, kwargs = call.mapped(own, lambda each, dim: split_tokens(each, dim, group), lambda each: each)
    output = forward(*args, **kwargs, **{KEYWORD: SplitRow(length, None)})
    if block is not next(reversed(model.blocks.values())):
        return output
    whole = join_tokens(output if isinstance(output, Tensor) else output[0], length, 1, group)
    return whole if isinstance(output, Tensor) else (whole, *output[1:])


class _Unprobed(LanguageModel):
    """Its probes need values. Their outcomes change little: the soft cap takes one more chunk of logits."""

    def chunk_as_on(self, device: torch.device, tokens: int) -> None:
        """The loss takes the chunks that it would there, up to a number."""
        self._chunk = max(chunk_tokens(self.rule.width, device, self._share), tokens // _MOST_CHUNKS)

    def _measure_rule(self) -> LogitRule:
        config = self.plain.config.get_text_config()
        width = config.vocab_size if self._head is None else self._head.out_features
        return LogitRule(width, cap=getattr(config, "final_logit_softcapping", None))

    def _keeps_documents_apart(self, seq_len: int) -> bool:
        return True


class _Runner:
    """Runs or skips each of some blocks that are built alike."""

    def __init__(self, ledger: Ledger, recompute: Recompute, kernels: Callable[[], Any]) -> None:
        self._ledger, self._recompute, self._kernels = ledger, recompute, kernels
        self._other_outputs: tuple[Any, ...] | None = None

    def attach(self, kind: dict[nn.Module, int], stack: ExitStack) -> None:
        for block, repeats in kind.items():
            vars(block)["forward"] = functools.partial(self._run, block.forward, repeats) if repeats else self._skip
            stack.callback(vars(block).pop, "forward")

    def _run(self, forward: Callable[..., Any], repeats: int, *args: Any, **kwargs: Any) -> Any:
        ledger = self._ledger
        start, ledger.repeats = len(ledger.events), repeats
        if self._recompute == "none":
            output = forward(*args, **kwargs)
        else:  # a function mode is off in the backward pass, so the recomputation gets its own
            output = recomputed(forward, args, kwargs, self._recompute == "selective", self._kernels)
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


class _GpuKernels(TorchFunctionMode):
    """Fake tensors take the CPU's paths. A GPU's attention fuses its dropout, and its dropout keeps a mask of bytes."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is functional.dropout:  # which passes its options on by name
            return (
                torch.native_dropout(args[0], kwargs["p"], True)[0] if kwargs["training"] and kwargs["p"] else args[0]
            )
        if func is functional.scaled_dot_product_attention:
            kwargs.pop("dropout_p", None)
            if kwargs.get("enable_gqa") and args[0].dtype == torch.float32:  # which no fused kernel takes
                with sdpa_kernel(SDPBackend.MATH):
                    return func(*args, **kwargs)
        return func(*args, **kwargs)


def _drop_gradients_together(members: list[nn.Parameter], ledger: Ledger, stack: ExitStack) -> None:
    """Those of a unit, as the engine does once it has reduced them."""

    def arrive(param: nn.Parameter) -> None:
        assert param.grad is not None
        ledger.mark_gradient(param.grad)
        if all(member.grad is not None for member in members):
            drop()

    def drop() -> None:
        for member in members:
            member.grad = None

    stack.callback(drop)
    for member in members:
        stack.callback(member.register_post_accumulate_grad_hook(arrive).remove)
