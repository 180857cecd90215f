"""The inference engine, called like the model that it holds."""

import os
from typing import Any, Self

from torch import nn

from shardwise.comm import Mesh
from shardwise.errors import UsageError
from shardwise.infer.adapters import Adapters
from shardwise.infer.generate import Generation, GenerationPath
from shardwise.infer.group import ServingGroup, ending_on_error
from shardwise.layout import TENSOR
from shardwise.models.source import AdapterFiles
from shardwise.parallel.tensor_parallel import TensorParallel
from shardwise.policy import Policy


class InferenceEngine(nn.Module):
    """Made by `shardwise.init_inference`. The ranks of a group make the same calls. Unknown names go to `module`."""

    def __init__(
        self,
        module: nn.Module,
        split: TensorParallel,
        group: ServingGroup,
        mesh: Mesh,
        policy: Policy | None,
        graphs: bool = False,
    ) -> None:
        super().__init__()
        self.module, self.training = module, False
        self.device, self.tensor_size = mesh.device, mesh.size(TENSOR)
        self.tensor_rank, self.data_rank, self.data_size = mesh.index(TENSOR), mesh.data_rank, mesh.data_size
        self._generation = Generation(module, policy, group, graphs)
        self._group, self._adapters = group, Adapters(module, split, group)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if "module" not in self.__dict__.get("_modules", ()):
                raise
            return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """What is read from the model is set on it: `engine.generation_config = ...` would otherwise do nothing."""
        is_own = "_adapters" not in vars(self) or name in vars(self) or name == "module" or hasattr(type(self), name)
        if is_own or not hasattr(self.module, name):
            super().__setattr__(name, value)
        else:
            setattr(self.module, name, value)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with self._group.together("a call of the model"):
            return self.module(*args, **kwargs)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """As transformers' `generate`, through the fused decoder where it can. A group's ranks get the same tokens."""
        with ending_on_error(kwargs.get("streamer")), self._group.together("generate"):
            return self._generation(self.module, args, kwargs)

    @property
    def last_path(self) -> GenerationPath | None:
        """Of this thread's last `generate`: `name` is "fused" or "graph", or it is "model" and `reason` says why."""
        return self._generation.last_path

    def train(self, mode: bool = True) -> Self:
        if mode:
            raise UsageError("An inference engine does not train. Build the model anew, and call initialize.")
        return super().train(False)

    def load_adapter(self, folder_or_hub_id: str | os.PathLike[str] | AdapterFiles, name: str = "default") -> None:
        """Reads this rank's cuts of a LoRA adapter in PEFT's format, and makes it the active one."""
        self._adapters.load(folder_or_hub_id, name)

    def set_adapter(self, name: str | None) -> None:
        """Makes an adapter the active one, unmerged, or with None gives the base model."""
        self._adapters.choose(name)

    def merge_adapter(self) -> None:
        """Adds the active adapter into the weights, where it costs no time."""
        self._adapters.merge()

    def unmerge_adapter(self) -> None:
        """Gives the weights back exactly the values that they had. The adapter stays active."""
        self._adapters.unmerge()

    def delete_adapter(self, name: str) -> None:
        """Frees an adapter. If it was the active one, the base model answers from now on."""
        self._adapters.delete(name)

    @property
    def active_adapter(self) -> str | None:
        return self._adapters.active
