"""The adapters that a PEFT model brings along. They stay PEFT's, and answer to the engine's calls too."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.errors import UsageError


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
