"""What `shardwise train` minimizes: the loss that the model itself would give for a step's documents as one batch.

Beside the cross-entropy, that may have a z-loss and a router's balance loss. Both are means over all tokens.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwise.comm import Mesh
from shardwise.data.batches import TokenBatch, in_documents
from shardwise.data.marks import START, TARGET, Marked, count_targets
from shardwise.parallel.experts.balance import balance_weight, choice_counts, setting_of
from shardwise.recipes.language_model import LanguageModel, attempt, keeping_random_state

_PROBE_TOKENS = 8


class TrainedModel(LanguageModel):
    """Reads the terms from the model's settings, and holds them against its own loss once. Collective."""

    def __init__(self, module: Any, call: Callable[..., Any], device: torch.device, seq_len: int = 0) -> None:
        super().__init__(module, call, device, seq_len)
        self._z_weight, self._choices = (
            setting_of(self.plain, name) for name in ("z_loss_coefficient", "num_experts_per_tok")
        )
        self._router_weight = 0.0
        row = np.linspace(self.rule.width // 16, self.rule.width // 2, _PROBE_TOKENS).astype(np.uint32)
        row |= np.where(np.arange(_PROBE_TOKENS), TARGET, START)
        batch = self.batch(row[None], last_tokens=True)
        with self.probing():
            output = attempt(lambda: self.run(batch.input_ids, labels=batch.input_ids))
            if getattr(output, "aux_loss", None) is not None:
                self._router_weight = balance_weight(self.plain)
            own = getattr(output, "loss", None)
            # Some have no loss of their own for text alone.
            if own is not None and own.isfinite() and attempt(lambda: self._explains(batch, output)) is not True:
                raise self.unsupported("its loss has more to it than cross-entropy, a z-loss and a router's balance")

    def run(self, ids: Tensor, positions: Tensor | None = None, **inputs: Any) -> Any:
        """In eval mode RWKV would divide its own weights, in place, and the next save would keep them so."""
        config = self.plain.config
        if not (every := getattr(config, "rescale_every", 0)):
            return super().run(ids, positions, **inputs)
        config.rescale_every = 0
        try:
            return super().run(ids, positions, **inputs)
        finally:
            config.rescale_every = every

    def losses(
        self, rows: Marked, turns: int, mesh: Mesh, second_order: Callable[[], bool], with_logits: bool = False
    ) -> Iterator[Tensor]:
        """One for each of this rank's `turns` micro-batches. Their mean over all turns and ranks is the loss of `rows`.

        Collective. Take each one's backward pass before asking for the next.
        """
        own = rows[mesh.data_rank :: mesh.data_size]
        every_token = bool(self._z_weight or self._router_weight)
        batches = [self.batch(own[turn::turns], every_token) for turn in range(turns)]
        per_target = mesh.data_size * turns / count_targets(rows)
        per_token = mesh.data_size * turns / int(in_documents(rows).sum()) if every_token else 0.0
        loads = None
        for batch in batches:
            loss, output = self.loss_and_output(batch, per_target, second_order(), with_logits or bool(self._z_weight))
            if self._router_weight and loads is None:
                loads = mesh.all_reduce(self._loads(batch, output) + self._loads_ahead(batches[1:]))
            loss = loss + self._terms(batch, output, loads) * per_token if every_token else loss
            del output
            if not loss.requires_grad:
                raise self.unsupported("its backward pass does not reach the weights that are to be trained")
            yield loss

    def _terms(self, batch: TokenBatch, output: Any, loads: Tensor | None) -> Tensor:
        """Summed over the batch's tokens. Given the experts' `loads`, the balance loss is such a sum too."""
        total = torch.zeros((), device=self.device)
        if self._z_weight:
            total = total + self._z_weight * _of_tokens(batch, output.logits.float().logsumexp(-1)).square().sum()
        if loads is not None:
            shares = loads * (self._choices * len(loads) / loads.sum())
            chances = torch.stack([layer.float().sum(0) for layer in _routings(batch, output)]).mean(0)
            total = total + self._router_weight * (chances * shares).sum()
        return total

    def _loads(self, batch: TokenBatch, output: Any) -> Tensor:
        """How often each expert is chosen, over all layers."""
        return choice_counts(torch.cat(_routings(batch, output)).detach(), self._choices)

    def _loads_ahead(self, batches: Sequence[TokenBatch]) -> Tensor | int:
        """The first gradient needs the whole step's loads, so the later micro-batches are run once just to count."""
        with torch.no_grad(), keeping_random_state(self.device):  # they will get the same dropout and jitter again
            return sum(self._loads(batch, self.output(batch)) for batch in batches)

    def _explains(self, batch: TokenBatch, output: Any) -> bool:
        loads = self._loads(batch, output) if self._router_weight else None
        terms = self._terms(batch, output, loads) / _PROBE_TOKENS
        logits, ids = output.logits[0].float(), batch.input_ids[0]
        rounding = 4 * (torch.finfo(output.loss.dtype).eps * output.loss + torch.finfo(output.logits.dtype).eps * terms)
        # The decoders that were cut from an encoder-decoder leave it to the caller to shift the labels.
        entropies = (torch.nn.functional.cross_entropy(*pair) for pair in ((logits[:-1], ids[1:]), (logits, ids)))
        return any((entropy + terms - output.loss).abs() <= rounding + 1e-5 for entropy in entropies)


def _routings(batch: TokenBatch, output: Any) -> list[Tensor]:
    """For each layer, each token's probabilities of the experts."""
    return [_of_tokens(batch, logits).softmax(-1) for logits in output.router_logits]


def _of_tokens(batch: TokenBatch, values: Tensor) -> Tensor:
    assert batch.tokens is not None
    return values.reshape(batch.input_ids.numel(), -1).index_select(0, batch.tokens)
