"""A transformers causal language model, run on packed rows without making all of its logits.

Architectures differ in what they do to the head's output, and in whether `position_ids` keeps packed documents
apart. Neither is declared anywhere, so both are measured on the model itself.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.errors import ModelError
from shardwise.nn.frozen import FrozenWhole
from shardwise.nn.parallel import ColumnParallel, OutputParallel
from shardwise.nn.quantized_weight import QuantizedWeight
from shardwise.recipes.batches import Batch, make_batch
from shardwise.recipes.encoding import Marked
from shardwise.recipes.loss import LogitRule, head_cross_entropy, plain_head_cross_entropy

_PROBE_TOKENS = 4
_HUGE = 1e9


class LanguageModel:
    """`call` runs `module`: it is the engine, or the module itself. Building one is collective."""

    def __init__(self, module: Any, call: Callable[..., Any], device: torch.device) -> None:
        plain = module.get_base_model() if hasattr(module, "get_base_model") else module
        self._call, self._device, self._name = call, device, type(plain).__name__
        self._head: Any = plain.get_output_embeddings()
        if hasattr(self._head, "modules_to_save"):  # PEFT's trained copy
            self._head = self._head.modules_to_save[self._head.active_adapters[0]]
        kind, self._share = type(self._head), None
        if isinstance(self._head, OutputParallel | ColumnParallel) and len(self._head.share.cut.parts) == 1:
            kind, self._share = kind.__bases__[-1], self._head.share
        self.is_quantized = any(isinstance(param, QuantizedWeight) for param in module.parameters())
        if getattr(kind, "forward", None) not in (nn.Linear.forward, FrozenWhole.forward):
            raise self._unsupported("its head is not a plain linear layer")
        training = module.training
        module.eval()
        with torch.no_grad():
            self.rule = self._measure_rule()
            self.packs = self._keeps_documents_apart()
        module.train(training)

    def batch(self, rows: Marked) -> Batch:
        return make_batch(rows, self._device, self.packs)

    def loss(self, batch: Batch, factor: float = 1.0, second_order: bool = False) -> Tensor:
        """`factor` times the summed cross-entropy of the batch's targets."""
        entropy = plain_head_cross_entropy if second_order else head_cross_entropy

        def compute(hidden: Tensor) -> Tensor:
            picked, head = hidden.flatten(0, 1).index_select(0, batch.places), self._head
            return entropy(picked, head.weight, head.bias, batch.targets, self.rule, factor, self._share)

        return self._at_head(compute, batch.input_ids, batch.position_ids)

    def hidden(self, batch: Batch) -> Tensor:
        """The head's input for each target."""
        return self._at_head(torch.clone, batch.input_ids, batch.position_ids).flatten(0, 1)[batch.places]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.rule.apply_(self._head(hidden).float())

    def _at_head(self, compute: Callable[[Tensor], Tensor], ids: Tensor, positions: Tensor | None = None) -> Tensor:
        """Run the model with `compute` in place of its head, so at a moment when the head's weight is gathered."""
        results = []

        def stand_in(hidden: Tensor) -> Tensor:
            results.append(compute(hidden))
            return hidden.new_zeros(len(hidden), 1, self._head.out_features)

        with self._head_replaced(stand_in):
            self._call(input_ids=ids, use_cache=False, **({} if positions is None else {"position_ids": positions}))
        if len(results) != 1:
            raise self._unsupported("it does not call its head exactly once")
        return results[0]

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
        """Have the head put out known values, and see what the model makes of them."""
        raw = torch.linspace(-60, 60, self._head.out_features, device=self._device).repeat(1, 2, 1)
        raw[0, 0, :2] = torch.tensor([2.0**-12, _HUGE])
        with self._head_replaced(lambda hidden: raw.clone()):
            ids = torch.ones(1, 2, dtype=torch.long, device=self._device)
            logits = self._call(input_ids=ids, use_cache=False).logits.float()
        small, large = logits[0, 0, :2].tolist()
        scale = small * 2**12
        rule = LogitRule(logits.shape[-1], scale, large if large < _HUGE * scale / 2 else None)
        if scale <= 0 or large <= 0 or not torch.allclose(rule.apply_(raw), logits, rtol=1e-4, atol=1e-4):
            raise self._unsupported("it changes its logits by more than a scale and a soft cap")
        return rule

    def _keeps_documents_apart(self) -> bool:
        generator = torch.Generator().manual_seed(0)
        ids = torch.randint(min(self.rule.width, 1000), (3, _PROBE_TOKENS), generator=generator).to(self._device)
        document, neighbours = ids[:1].expand(2, -1), ids[1:]
        alone = self._at_head(torch.clone, torch.cat([document, neighbours], 1))[:, :_PROBE_TOKENS]
        # The kernels round a quantized layer's inputs, which makes more of a difference in the last bit.
        rounding = max(0.03 if self.is_quantized else 1e-4, 4 * torch.finfo(alone.dtype).eps)
        if not alone.isfinite().all():
            raise ModelError(f"{self._name} puts out NaN or infinity. Check its weights, or use a wider precision.")
        if _distance(alone[0], alone[1]) > rounding:
            raise self._unsupported("its tokens see the ones after them, so it is not a causal language model")
        positions = torch.arange(_PROBE_TOKENS, device=self._device).repeat(2, 2)
        try:
            packed = self._at_head(torch.clone, torch.cat([neighbours, document], 1), positions)[:, _PROBE_TOKENS:]
        except TypeError:  # it takes no position_ids
            return False
        # Strict in any precision: a false alarm only costs the padding of unpacked rows.
        return _distance(packed[0], packed[1]) <= 1e-5 and _distance(packed, alone) <= rounding

    def _unsupported(self, reason: str) -> ModelError:
        return ModelError(
            f"this command cannot run {self._name}: {reason}. Use shardwise.initialize with the model's own loss."
        )


def _distance(a: Tensor, b: Tensor) -> float:
    return float((a.float() - b.float()).norm() / b.float().norm().clamp(min=1e-30))
