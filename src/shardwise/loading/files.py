"""Files over which a model's tensors are spread, each tensor whole."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from shardwise.errors import ModelError
from shardwise.layout import Box
from shardwise.storage import Tensors
from shardwise.storage.statefile import StateFile
from shardwise.storage.torchfile import StoredTensor


class WholeFiles(Tensors):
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
