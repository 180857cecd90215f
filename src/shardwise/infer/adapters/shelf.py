"""The adapters of an engine, of which at most one is active. Calls are collective over one tensor-parallel group."""

import os
from typing import Any

import torch
from torch import nn

from shardwise.config import did_you_mean
from shardwise.errors import ConfigError, UsageError
from shardwise.infer.adapters.adapter import BroughtAdapter, LoadedAdapter, brought_adapters
from shardwise.infer.adapters.reading import read_adapter
from shardwise.infer.group import ServingGroup
from shardwise.loading import find_adapter
from shardwise.models.source import AdapterFiles
from shardwise.nn.quantized_weight import QuantizedWeight
from shardwise.parallel.tensor_parallel import TensorParallel


class Adapters:
    def __init__(self, model: nn.Module, split: TensorParallel, group: ServingGroup) -> None:
        self._model, self._split, self._group = model, split, group
        brought, self.active = brought_adapters(model)
        self._by_name: dict[str, LoadedAdapter | BroughtAdapter] = dict(brought)

    def load(self, source: str | os.PathLike[str] | AdapterFiles, name: str) -> None:
        with self._group.together(f"load_adapter(name={name!r})"), torch.inference_mode(False):
            if not isinstance(source, str | os.PathLike | AdapterFiles):
                raise ConfigError(f"load_adapter takes a folder or a hub id, not a {type(source).__name__}.")
            if not isinstance(name, str) or not name:
                raise ConfigError(f"An adapter's name is a string that is not empty, not {name!r}.")
            if name in self._by_name:
                raise UsageError(f"There is an adapter {name!r} already. Give another name=, or delete_adapter first.")
            adapter, digest = read_adapter(find_adapter(source), self._model, self._split, self._group)
            if not self._group.same(digest):
                raise ConfigError("The ranks of a tensor-parallel group read different adapters. Give each the same.")
            self._switch(name, adapter)
            self._by_name[name] = adapter

    def choose(self, name: str | None) -> None:
        with self._group.together(f"set_adapter({name!r})"):
            self._switch(name, None if name is None else self._named(name))

    def merge(self) -> None:
        with self._group.together("merge_adapter"):
            if self.active is None:
                raise UsageError("No adapter is active, so there is none to merge. Call load_adapter or set_adapter.")
            if any(isinstance(param, QuantizedWeight) for param in self._model.parameters()):
                raise UsageError(
                    "An adapter cannot be merged into quantized weights: rounding would erase most of it. Leave it "
                    "unmerged, or merge it into the floating-point model and quantize that."
                )
            self._by_name[self.active].merge()

    def unmerge(self) -> None:
        with self._group.together("unmerge_adapter"):
            if self.active is not None:
                self._by_name[self.active].unmerge()

    def delete(self, name: str) -> None:
        with self._group.together(f"delete_adapter({name!r})"):
            adapter = self._named(name)
            if name == self.active:
                self._switch(None, None)
            if isinstance(adapter, BroughtAdapter):
                adapter.delete()
                self._switch(self.active, self._by_name.get(self.active or ""))  # PEFT picks another one by itself
            del self._by_name[name]

    def _named(self, name: Any) -> LoadedAdapter | BroughtAdapter:
        if not isinstance(name, str):
            raise ConfigError(f"One adapter is active at a time: give its name, not {name!r}.")
        if name not in self._by_name:
            remedy = did_you_mean(name, self._by_name) if self._by_name else "Call load_adapter first."
            raise ConfigError(f"There is no adapter {name!r}. {remedy}")
        return self._by_name[name]

    def _switch(self, name: str | None, adapter: LoadedAdapter | BroughtAdapter | None) -> None:
        if self.active is not None:
            self._by_name[self.active].deactivate()
            self.active = None
        if adapter is not None:
            adapter.activate()
            self.active = name
