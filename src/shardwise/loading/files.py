"""Files over which a model's tensors are spread, each tensor whole."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import torch

from shardwise.errors import ModelError
from shardwise.layout import Box
from shardwise.storage import Tensors
from shardwise.storage.statefile import StateFile
from shardwise.storage.torchfile import StoredTensor


class WholeFiles(Tensors):
    def __init__(self, path: Path, files: Sequence[StateFile]) -> None:
        self.path = path
        self._tensors: dict[str, StoredTensor] = {}
        for file in files:
            for name, tensor in file.tensors.items():
                if (first := self._tensors.setdefault(name, tensor)) is not tensor:
                    raise ModelError(
                        f"{name} is in both {first.path} and {file.path}. List each weight once, or if the files are "
                        'the slices of tensor-parallel ranks, give "type": "Megatron".'
                    )
        self.specs = {name: tensor.spec for name, tensor in self._tensors.items()}

    def read_into(self, name: str, box: Box, out: torch.Tensor) -> None:
        self._tensors[name].read_into(box, out)
