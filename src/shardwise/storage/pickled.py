"""Files written by `torch.save`, such as `pytorch_model.bin`. Their pickles are never allowed to run code."""

from collections.abc import Mapping
from typing import Any

import torch

from shardwise.errors import ModelError
from shardwise.layout import Box
from shardwise.storage.inert import Foreign, TensorView
from shardwise.storage.tensorfile import TensorFile
from shardwise.storage.tensors import TensorSpec
from shardwise.storage.torchfile import TorchFile


class PickledReader(TensorFile):
    """Learns from the pickle where each tensor lies, and then reads like any other file."""

    def _index(self, size: int) -> None:
        self._loaded: Mapping[str, torch.Tensor] = {}
        file = TorchFile(self.path)
        if file.compressed:  # zipped anew, so no tensor lies in it as it is
            self._loaded = self._checked(self._load(), torch.Tensor)
            self.specs = {name: TensorSpec.of(tensor) for name, tensor in self._loaded.items()}
            return
        for name, view in self._checked(file.content, TensorView).items():
            tensor = file.locate(view)
            self.specs[name], self._extents[name] = tensor.spec, tensor.extent

    def read_into(self, name: str, box: Box, out: torch.Tensor) -> None:
        if name in self._loaded:
            out.detach().copy_(self._loaded[name].detach()[box.slices])
        else:
            super().read_into(name, box, out)

    def close(self) -> None:
        self._loaded = {}
        super().close()

    def _load(self) -> object:
        try:
            with self.path.open("rb") as file:
                return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged pickle fails in any way at all
            raise self._damaged("it is not a state_dict() as torch.save writes it") from error

    def _checked(self, content: object, kind: type) -> Mapping[str, Any]:
        values = content.values() if isinstance(content, Mapping) else [content]
        if any(isinstance(value, Foreign) and "sparse" not in value.kind for value in values):
            raise ModelError(
                f"{self.path} holds objects other than tensors, and loading them could run code. "
                "Save only the state_dict(), preferably as safetensors."
            )
        if not isinstance(content, Mapping) or not all(
            isinstance(name, str)
            and isinstance(value, kind)
            and getattr(value, "layout", torch.strided) == torch.strided
            for name, value in content.items()
        ):
            raise ModelError(f"{self.path} is not a dictionary of dense tensors. Save the model's state_dict() alone.")
        return content
