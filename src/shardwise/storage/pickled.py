"""Files written by `torch.save`, such as `pytorch_model.bin`. Their pickles are never allowed to run code."""

from __future__ import annotations

import pickle
import zipfile
from collections.abc import Mapping

import torch

from shardwise.errors import ModelError
from shardwise.layout import Box
from shardwise.storage.tensorfile import Extent, TensorFile, TensorSpec


class PickledReader(TensorFile):
    """Loads the pickle onto the meta device, to learn where each tensor lies, and then reads like any other file."""

    def _index(self, size: int) -> None:
        self._loaded: Mapping[str, torch.Tensor] = {}
        tensors = self._load("meta") if self._is_plain_archive() else {}
        offsets = {name: getattr(t.untyped_storage(), "_checkpoint_offset", None) for name, t in tensors.items()}
        if tensors and None not in offsets.values():
            for name, tensor in tensors.items():
                start = (offsets[name] or 0) + int(tensor.storage_offset()) * tensor.itemsize
                self._extents[name] = Extent(start, tensor.stride())
        else:  # the format from before PyTorch 1.6 has no index, so it can only be read whole
            tensors = self._loaded = self._load("cpu")
        self.specs = {name: TensorSpec(tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}

    def read_into(self, name: str, box: Box, out: torch.Tensor) -> None:
        if name in self._loaded:
            out.detach().copy_(self._loaded[name].detach()[box.slices])
        else:
            super().read_into(name, box, out)

    def close(self) -> None:
        self._loaded = {}
        super().close()

    def _is_plain_archive(self) -> bool:
        try:
            with zipfile.ZipFile(self.path) as archive:
                return all(member.compress_type == zipfile.ZIP_STORED for member in archive.infolist())
        except zipfile.BadZipFile:
            return False

    def _load(self, device: str) -> Mapping[str, torch.Tensor]:
        try:
            with self.path.open("rb") as file:
                content = torch.load(file, map_location=device, weights_only=True)
        except Exception as error:  # a damaged pickle fails in any way at all
            if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
                raise ModelError(
                    f"{self.path} holds objects other than tensors, and loading them could run code. "
                    "Save only the state_dict(), preferably as safetensors."
                ) from error
            raise self._damaged("it is truncated, or was not written by torch.save") from error
        if not isinstance(content, Mapping) or not all(
            isinstance(name, str) and isinstance(value, torch.Tensor) and value.layout == torch.strided
            for name, value in content.items()
        ):
            raise ModelError(f"{self.path} is not a dictionary of dense tensors. Save the model's state_dict() alone.")
        return content
