"""A source's files as they are, before any model is known."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from shardwise.errors import ModelError
from shardwise.layout import Box
from shardwise.loading.trained import TrainedWeights
from shardwise.materialize.mismatch import published_quantization
from shardwise.models.source import AdapterFiles, ModelSource
from shardwise.quant.folder import QuantizedFolder
from shardwise.storage import Tensors, WeightFiles
from shardwise.storage.scaled import ScaledWeights
from shardwise.storage.statefile import StateFile
from shardwise.storage.torchfile import StoredTensor

_ADAPTERS_OWN = re.compile(r"(.*\.lora_\w+)\.default(\.\w+)?")


def open_stored(source: ModelSource) -> Tensors:
    """Of an adapter, its base's. Opening finds a missing or truncated file."""
    if source.adapter is not None:
        return open_stored(source.adapter.base)
    if source.kind == "file":
        return decoded(WholeFiles(source.path, [StateFile(source.path)]), source)
    if source.kind == "quantized":
        return QuantizedFolder(source.path)
    return TrainedWeights(source.path) if source.kind == "training" else decoded(WeightFiles(source.path), source)


def decoded(files: Tensors, source: ModelSource) -> Tensors:
    """With the values of MXFP4 and FP8 weights. It takes the files over, and refuses other libraries' formats."""
    try:
        settings = quantization_of(source)
    except BaseException:
        files.close()
        raise
    return files if settings is None else ScaledWeights(files, settings)


def quantization_of(source: ModelSource) -> dict[str, Any] | None:
    if source.config_file is None:
        return None
    return published_quantization(source.config_content() or {}, str(source.config_file))


def open_adapter_files(adapter: AdapterFiles) -> Tensors:
    """Under the keys of PEFT's files."""
    if not adapter.path.is_dir():
        return WeightFiles(adapter.path)
    saved = TrainedWeights(adapter.path)
    own = filter(None, map(_ADAPTERS_OWN.fullmatch, saved.specs))
    keys = adapter.keys or {"".join(found.groups("")): found[0] for found in own}
    return Renamed(saved, {key: name for key, name in keys.items() if name in saved.specs})


class Renamed(Tensors):
    """`keys` has, by its new name, the name of each tensor that is taken. It takes the files over."""

    def __init__(self, files: Tensors, keys: Mapping[str, str]) -> None:
        self.path, self._files, self._keys = files.path, files, keys
        self.specs = {name: files.specs[key] for name, key in keys.items()}

    def read_into(self, name: str, box: Box, out: torch.Tensor) -> None:
        self._files.read_into(self._keys[name], box, out)

    def close(self) -> None:
        self._files.close()


class WholeFiles(Tensors):
    """Files over which a model's tensors are spread, each tensor whole."""

    def __init__(self, path: Path, files: Sequence[StateFile]) -> None:
        self.path = path
        self._with_extra_state = {key: file for file in files for key in file.extra_states}
        self._tensors: dict[str, StoredTensor] = {}
        for file in files:
            for name, tensor in file.tensors.items():
                if (first := self._tensors.setdefault(name, tensor)) is not tensor:
                    raise ModelError(
                        f"{name} is in both {first.path} and {file.path}. List each weight once, or if the files are "
                        'the slices of tensor-parallel ranks, give "type": "Megatron".'
                    )
        self.specs = {name: tensor.spec for name, tensor in self._tensors.items()}

    def has_extra_state(self, key: str) -> bool:
        return key in self.specs or key in self._with_extra_state

    def extra_state(self, key: str) -> Any:
        return self.read(key) if key in self.specs else self._with_extra_state[key].read_extra_state(key)

    def read_into(self, name: str, box: Box, out: torch.Tensor) -> None:
        self._tensors[name].read_into(box, out)
