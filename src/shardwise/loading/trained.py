"""The weights in a training checkpoint, ours or DeepSpeed's."""

import os
import re
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardwise.checkpoint.folder import as_folder
from shardwise.checkpoint.matching import logical_name, match_tensors, saved_specs
from shardwise.checkpoint.opening import open_checkpoint
from shardwise.errors import ModelError
from shardwise.layout import Box, Piece
from shardwise.loading.moq import as_computed
from shardwise.materialize.adapters import without_adapters
from shardwise.materialize.model_tensors import model_tensors
from shardwise.materialize.report import listing
from shardwise.storage import Tensors, TensorSpec, read_json

_PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_OF_PEFT = re.compile(
    r"^(base_model\.model|prompt_encoder)\.|\.(base_layer|original_module|modules_to_save|lora_\w+)\."
)
_EXPORT = "Load the checkpoint into an engine that has the base model's weights, and call engine.export"


def folder_with_config(tag: Path) -> Path | None:
    """Where Hugging Face's Trainer has put the config.json. One with no `model_type` is most likely DeepSpeed's own."""
    configs = (folder / "config.json" for folder in (tag, Path(os.path.abspath(tag)).parent))
    return next((path.parent for path in configs if os.path.isfile(path) and "model_type" in read_json(path)), None)


class TrainedWeights(Tensors):
    def __init__(self, folder: Path) -> None:
        self.checkpoint = checkpoint = as_computed(open_checkpoint(folder))
        self.path, self.dtype = as_folder(checkpoint.path), _PRECISIONS.get(checkpoint.run.precision or "")
        self._extra_state = {logical_name(name): state for name, state in checkpoint.run.extra_state.items()}
        self._keys = {logical_name(name): key for name, key in checkpoint.keys_by_name().items()}
        self.specs = {name: TensorSpec(*checkpoint.tensors[key][:2]) for name, key in self._keys.items()}

    def match(self, model: nn.Module | None) -> None:
        """Takes the model's names and shapes, which a flat tensor does not tell. None: it is a model without PEFT."""
        checkpoint, own = self.checkpoint, [] if model is None else model_tensors(model)
        if model is not None and not any(map(_OF_PEFT.search, self._keys)):
            own = list(without_adapters(model, own).tensors.values())
        wanted, stored = saved_specs(own), checkpoint.keys_by_name()
        if model is not None:
            checkpoint.warn_of_unrounded()
        paired = match_tensors(checkpoint, wanted).keys
        taken, shapes = set(paired.values()), {names[0]: spec.shape for names, spec in wanted.items()}
        left = {logical_name(name): key for name, key in stored.items() if key not in taken}
        self._refuse_partial([name for name in left if _OF_PEFT.search(name)])
        # A tie is stored once. Under its other names it may fill a model that does not tie them, or is checked.
        for alias, name in checkpoint.run.ties.items():
            if name in stored and stored[name] not in taken:
                left.setdefault(logical_name(alias), stored[name])
        self._keys, self.as_in_model = left | paired, paired.keys()
        self.specs = {
            name: TensorSpec(shapes[name] if name in paired else saved.shape, saved.dtype)
            for name, saved in ((name, checkpoint.tensors[key]) for name, key in self._keys.items())
        }

    def read_into(self, name: str, box: Box, out: torch.Tensor) -> None:
        self.checkpoint.read_into(self._keys[name], [Piece(box, Box.whole(box.shape))], out, self.specs[name].shape)

    def has_extra_state(self, key: str) -> bool:
        return key.rpartition(".")[0] in self._extra_state

    def extra_state(self, key: str) -> Any:
        return self._extra_state[key.rpartition(".")[0]]

    def companion(self, name: str) -> dict[str, Any] | None:
        if (recorded := self.checkpoint.run.huggingface) is not None:
            return {"config.json": recorded.config, "generation_config.json": recorded.generation_config}.get(name)
        folder = folder_with_config(self.path)
        return read_json(folder / name) if folder is not None and (folder / name).is_file() else None

    def close(self) -> None:
        self.checkpoint.close()

    def _refuse_partial(self, adapter: list[str]) -> None:
        if adapter:
            added = [name for name in adapter if "lora_" in name] or adapter
            raise ModelError(
                f"{self.path} is from a run with a PEFT adapter, and the model lacks {listing(added)}. Run "
                "`shardwise checkpoint export` on it: with --merge for one model, or without for load_adapter."
            )
        if excluded := self.checkpoint.run.excluded:
            raise ModelError(
                f"{self.path} was saved with exclude_frozen_parameters, so it lacks {listing(excluded)}. {_EXPORT}."
            )
