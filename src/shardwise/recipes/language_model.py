"""A transformers causal language model, run on packed rows without making all of its logits.

Architectures differ in what they do to the head's output, and in whether `position_ids` keeps packed documents
apart. Neither is declared anywhere, so both are measured on the model itself.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.data.batches import TokenBatch, make_batch
from shardwise.data.marks import Marked
from shardwise.errors import ModelError, ShardwiseError
from shardwise.layout import SEQUENCE
from shardwise.nn.frozen import FrozenWhole
from shardwise.nn.fused_loss import LogitRule, head_cross_entropy
from shardwise.nn.parallel_layers import ColumnParallel, OutputParallel, own_class
from shardwise.nn.quantized_weight import QuantizedWeight
from shardwise.parallel.cuts import using_cuts
from shardwise.policy.blocks import has_plain_attention
from shardwise.recipes.leaks import LeakProbe
from shardwise.train import Engine

_HUGE = 1e9
_MISFITS = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


class LanguageModel:
    """`call` runs `module`: it is the engine, or the module itself. Building one is collective.

    `seq_len` is that of the rows to come. A model whose logits are more than a linear head, a scale and a soft cap
    makes them itself, all at once.
    """

    def __init__(self, module: Any, call: Callable[..., Any], device: torch.device, seq_len: int = 0) -> None:
        self.plain = module.get_base_model() if hasattr(module, "get_base_model") else module
        self._module, self._call, self.device = module, call, device
        # The ranks that share the work of the loss, if `call` is an engine.
        self.sequence = call.zero.mesh.group(SEQUENCE) if isinstance(call, Engine) else None
        self.is_quantized = any(isinstance(param, QuantizedWeight) for param in module.parameters())
        self._chunk: int | None = None  # the tokens that the loss takes at a time, if not as many as suit the device
        self._takes_modalities = "mm_token_type_ids" in inspect.signature(self.plain.forward).parameters
        self._head: Any = self.plain.get_output_embeddings()
        if hasattr(self._head, "modules_to_save"):  # PEFT's trained copy
            self._head = self._head.modules_to_save[self._head.active_adapters[0]]
        kind, self._share = type(self._head), None
        if isinstance(self._head, OutputParallel | ColumnParallel) and len(self._head.share.cut.parts) == 1:
            kind, self._share = own_class(self._head), self._head.share
        if getattr(kind, "forward", None) not in (nn.Linear.forward, FrozenWhole.forward):
            self._head = None
        with self.probing():
            self.rule = self._measure_rule()
            self.packs = self._keeps_documents_apart(0 if has_plain_attention(self.plain) else seq_len)

    def batch(self, rows: Marked, last_tokens: bool = False) -> TokenBatch:
        return make_batch(rows, self.device, self.packs, last_tokens)

    def loss(self, batch: TokenBatch, factor: float = 1.0, second_order: bool = False) -> Tensor:
        """`factor` times the summed cross-entropy of the batch's targets."""
        return self.loss_and_output(batch, factor, second_order)[0]

    def loss_and_output(
        self, batch: TokenBatch, factor: float, second_order: bool = False, with_logits: bool = False
    ) -> tuple[Tensor, Any]:
        """Also what the model returns, whose logits are real only `with_logits`."""
        if with_logits or self._head is None:
            output = self.run(batch.input_ids, batch.position_ids)
            logits = output.logits.flatten(0, 1).index_select(0, batch.places).float()
            return nn.functional.cross_entropy(logits, batch.targets, reduction="sum") * factor, output
        entropy = partial(head_cross_entropy, chunk=self._chunk, second_order=second_order, sequence=self.sequence)

        def compute(hidden: Tensor) -> Tensor:
            picked, head = hidden.flatten(0, 1).index_select(0, batch.places), self._head
            with using_cuts(head):
                return entropy(picked, head.weight, head.bias, batch.targets, self.rule, factor, self._share)

        return self._at_head(compute, batch.input_ids, batch.position_ids)

    def output(self, batch: TokenBatch) -> Any:
        """What the model returns, at no cost for logits where that can be helped."""
        inputs = batch.input_ids, batch.position_ids
        return self.run(*inputs) if self._head is None else self._at_head(Tensor.detach, *inputs)[1]

    def hidden(self, batch: TokenBatch) -> Tensor:
        """What `logits` takes, for each target."""
        return self._features(batch.input_ids, batch.position_ids).flatten(0, 1)[batch.places]

    def logits(self, hidden: Tensor) -> Tensor:
        return hidden.float() if self._head is None else self.rule.apply_(self._head(hidden).float())

    def run(self, ids: Tensor, positions: Tensor | None = None, **inputs: Any) -> Any:
        if positions is not None:
            inputs["position_ids"] = positions
        if self._takes_modalities:  # some will not train unless they are told that every token is text
            inputs["mm_token_type_ids"] = torch.zeros_like(ids)
        return self._call(input_ids=ids, use_cache=False, return_dict=True, **inputs)

    @contextmanager
    def probing(self) -> Iterator[None]:
        training = self._module.training
        self._module.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            self._module.train(training)

    def unsupported(self, reason: str) -> ModelError:
        return ModelError(
            f"this command cannot run {type(self.plain).__name__}: {reason}. Use shardwise.initialize with the "
            "model's own loss."
        )

    def _features(self, ids: Tensor, positions: Tensor | None = None) -> Tensor:
        if self._head is None:
            return self.run(ids, positions).logits.clone()
        return self._at_head(_as_the_head_reads, ids, positions)[0]

    def _at_head(
        self, compute: Callable[[Tensor], Tensor], ids: Tensor, positions: Tensor | None
    ) -> tuple[Tensor, Any]:
        """Run the model with `compute` in place of its head, so at a moment when the head's weight is gathered."""
        results = []

        def stand_in(hidden: Tensor) -> Tensor:
            results.append(compute(hidden))
            return hidden.new_zeros(len(hidden), 1, self._head.out_features)

        with self._head_replaced(stand_in):
            output = self.run(ids, positions)
        (result,) = results
        return result, output

    @contextmanager
    def _head_replaced(self, forward: Callable[[Tensor], Tensor]) -> Iterator[None]:
        attributes = vars(self._head)
        own = attributes.get("forward")
        attributes["forward"] = forward
        try:
            yield
        finally:
            del attributes["forward"]
            if own is not None:
                attributes["forward"] = own

    def _measure_rule(self) -> LogitRule:
        ids = torch.full((1, 2), 3, device=self.device)
        output = attempt(lambda: self.run(ids))
        if isinstance(output, Exception):
            cause = f"{type(output).__name__}: {' '.join(str(output).split()).rstrip('.')}"
            raise self.unsupported(f"it does not run on text alone ({cause})") from output
        logits = getattr(output, "logits", None)
        if logits is None or logits.shape[:-1] != ids.shape:
            raise self.unsupported("it does not give one row of logits for each token")
        if self._head is not None and isinstance(rule := attempt(lambda: self._rule_of_head(ids)), LogitRule):
            return rule
        self._head = None
        return LogitRule(logits.shape[-1])

    def _rule_of_head(self, ids: Tensor) -> LogitRule | None:
        """Have the head put out known values, and see what the model makes of them."""
        raw, inputs = torch.linspace(-60, 60, self._head.out_features, device=self.device).repeat(1, 2, 1), []
        raw[0, 0, :2] = torch.tensor([2.0**-12, _HUGE])

        def known(hidden: Tensor) -> Tensor:
            inputs.append(hidden.shape[:-1])
            return raw.clone()

        with self._head_replaced(known):
            logits = self.run(ids).logits.float()
        small, large = logits[0, 0, :2].tolist()
        scale = small * 2**12
        rule = LogitRule(logits.shape[-1], scale, large if large < _HUGE * scale / 2 else None)
        if inputs != [ids.shape] or scale <= 0 or large <= 0:
            return None
        self._features(ids)  # the model must not mind the stand-in's shape
        return rule if torch.allclose(rule.apply_(raw), logits, rtol=1e-4, atol=1e-4) else None

    def _keeps_documents_apart(self, seq_len: int) -> bool:
        probe = LeakProbe(self._features, self.rule.width, self.device, self.is_quantized)
        if not probe.alone.isfinite().all():
            name = type(self.plain).__name__
            raise ModelError(f"{name} puts out NaN or infinity. Check its weights, or use a wider precision.")
        if not probe.is_causal():
            raise self.unsupported("its tokens see the ones after them, so it is not a causal language model")
        packs = attempt(lambda: probe.packs(seq_len)) is True
        if not packs and probe.minds_padding():
            raise self.unsupported("what it gives for a token depends on the length of the row")
        return packs


def _as_the_head_reads(hidden: Tensor) -> Tensor:
    kind = hidden.device.type
    return hidden.to(torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden.dtype, copy=True)


def keeping_random_state(device: torch.device) -> AbstractContextManager[None]:
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


def attempt(trial: Callable[[], Any]) -> Any:
    """The result, or the exception with which a model's own code turns down inputs that it was not made for."""
    try:
        return trial()
    except (ShardwiseError, torch.OutOfMemoryError):
        raise
    except _MISFITS as error:
        return error
