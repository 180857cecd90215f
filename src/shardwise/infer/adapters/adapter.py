"""How an adapter is switched on and off and merged: one that was read from files, or one that a PEFT model brought."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from shardwise.errors import UsageError
from shardwise.nn.frozen import Frozen
from shardwise.nn.low_rank import AdaptableEmbedding, LowRank, Rounded
from shardwise.nn.quantized_weight import QuantizedWeight, trade_places


@dataclass(eq=False)
class LayerUpdate:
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
class LoadedAdapter:
    updates: list[LayerUpdate] = field(default_factory=list)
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


def tied_parameters(model: nn.Module) -> set[int]:
    held = Counter(id(param) for module in model.modules() for param in module.parameters(recurse=False))
    return {key for key, holders in held.items() if holders > 1}


class BroughtAdapter:
    def __init__(self, model: Any, name: str) -> None:
        self._model, self._name = model, name
        self._originals: list[tuple[Any, list[Tensor]]] = []  # each layer that we merged, and its values before

    def activate(self) -> None:
        self._model.set_adapter(self._name)
        self._enable(True)

    def deactivate(self) -> None:
        self._check_has_layers()
        self.unmerge()
        self._enable(False)

    @torch.no_grad()
    def merge(self) -> None:
        self._check_has_layers()
        tied = tied_parameters(self._model)
        for layer in _layers(self._model):
            if hasattr(layer, "merge") and not layer.merged:
                params = list(layer.get_base_layer().parameters())
                if tied.isdisjoint(map(id, params)):  # the layer that shares the weight would change too
                    self._originals.append((layer, [param.to("cpu", copy=True) for param in params]))
                    layer.merge()

    @torch.no_grad()
    def unmerge(self) -> None:
        for layer in _layers(self._model):
            if getattr(layer, "merged", False):
                layer.unmerge()
        while self._originals:
            layer, values = self._originals.pop()
            for param, value in zip(layer.get_base_layer().parameters(), values, strict=True):
                param.data.copy_(value)  # PEFT subtracts, which does not give back what was rounded away

    def delete(self) -> None:
        if len(self._model.peft_config) > 1:  # a PeftModel does not run without any, so the last stays, switched off
            self._model.delete_adapter(self._name)
        self._enable(False)

    def _enable(self, enabled: bool) -> None:
        for layer in _layers(self._model):
            layer.enable_adapters(enabled)
        self._model.requires_grad_(False)  # PEFT unfreezes what it switches on

    def _check_has_layers(self) -> None:
        if self._model.peft_config[self._name].is_prompt_learning or not _layers(self._model):
            raise UsageError(
                f"The model's adapter {self._name!r} has no layers to switch or merge. Use the calls of engine.module."
            )


def brought_adapters(model: Any) -> tuple[dict[str, BroughtAdapter], str | None]:
    """By name, and the active one."""
    configs = getattr(model, "peft_config", None)
    if not isinstance(configs, dict) or not configs or not hasattr(model, "set_adapter"):
        return {}, None
    active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    disabled = any(layer.disable_adapters for layer in _layers(model))
    return {name: BroughtAdapter(model, name) for name in configs}, None if disabled or not active else active[0]


def _layers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(type(module), "adapter_layer_names")]
