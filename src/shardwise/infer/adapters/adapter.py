"""An adapter that was read from files, and how it is switched on and off and merged."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from shardwise.nn.frozen import Frozen
from shardwise.nn.low_rank import AdaptableEmbedding, LowRank, Rounded
from shardwise.nn.quantized_weight import QuantizedWeight, trade_places


@dataclass(eq=False)
class Update:
    """A low-rank update of one layer."""

    layer: Any
    low_rank: LowRank
    transposed: bool  # the layer stores [inputs, outputs], as an embedding does too
    mergeable: bool  # not into a weight that another layer shares, which would change too
    rounded: list[Rounded] | None = None  # while it is merged
    _hook: RemovableHandle | None = None

    def attach(self) -> None:
        if isinstance(self.layer, Frozen | AdaptableEmbedding):
            self.layer.updates = (self.low_rank,)
        else:
            self._hook = self.layer.register_forward_hook(self.low_rank.hook, with_kwargs=True, prepend=True)

    def detach(self) -> None:
        if isinstance(self.layer, Frozen | AdaptableEmbedding):
            self.layer.updates = ()
        elif self._hook is not None:
            self._hook.remove()


@dataclass(eq=False)
class Replacement:
    """A tensor that the adapter has whole. It trades places with the model's, and so holds that one meanwhile."""

    module: nn.Module
    attribute: str
    other: Tensor
    unties: bool  # the module gets a parameter of its own, and those that were tied to it keep theirs

    def is_void(self) -> bool:
        return not self.unties and torch.equal(getattr(self.module, self.attribute), self.other)

    def trade(self) -> None:
        current = getattr(self.module, self.attribute)
        if self.unties:
            setattr(self.module, self.attribute, self.other)
            self.other = current
            return
        if isinstance(current, QuantizedWeight) or isinstance(self.other, QuantizedWeight):
            trade_places(current, self.other)
            return
        kept = current.detach().clone()
        current.detach().copy_(self.other)  # in place, since it may be a stretch of a fused matrix
        self.other = kept


@dataclass(eq=False)
class Adapter:
    updates: list[Update] = field(default_factory=list)
    replacements: list[Replacement] = field(default_factory=list)

    @torch.inference_mode()
    def activate(self) -> None:
        # PEFT saves the embeddings beside an adapter for them, though they have not changed.
        self.replacements = [replacement for replacement in self.replacements if not replacement.is_void()]
        for replacement in self.replacements:
            replacement.trade()
        for update in self.updates:
            update.attach()

    @torch.inference_mode()
    def deactivate(self) -> None:
        self.unmerge()
        for update in self.updates:
            update.detach()
        for replacement in reversed(self.replacements):
            replacement.trade()

    @torch.inference_mode()
    def merge(self) -> None:
        for update in self.updates:
            if update.mergeable and update.rounded is None:
                update.rounded = update.low_rank.merge_into(update.layer.weight, update.transposed)
                update.detach()

    @torch.inference_mode()
    def unmerge(self) -> None:
        for update in self.updates:
            if update.rounded is not None:
                update.low_rank.take_out_of(update.layer.weight, update.transposed, update.rounded)
                update.rounded = None
                update.attach()
