"""Files written by `torch.save`, such as `pytorch_model.bin`. Their pickles are never allowed to run code."""

from __future__ import annotations

import pickle
import struct
import zipfile
from collections.abc import Mapping

import torch

from shardwise.errors import ModelError
from shardwise.layout import Box
from shardwise.storage.tensorfile import Extent, TensorFile, TensorSpec

_ZIP_HEADER = struct.Struct("<26xHH")  # it ends with the lengths of the two fields between it and the content


class PickledReader(TensorFile):
    """Loads the pickle onto the meta device, to learn where each tensor lies, and then reads like any other file."""

    def _index(self, size: int) -> None:
        self._loaded: Mapping[str, torch.Tensor] = {}
        records = self._records()
        tensors = self._load("meta") if records else {}
        offsets = {name: getattr(t.untyped_storage(), "_checkpoint_offset", -1) for name, t in tensors.items()}
        # Torch works the offsets out from its own way of zipping, so they count only if the archive confirms them.
        if tensors and all(offsets[name] in records or not tensor.numel() for name, tensor in tensors.items()):
            for name, tensor in tensors.items():
                start = offsets[name] + int(tensor.storage_offset()) * tensor.itemsize
                self._extents[name] = Extent(start, tensor.stride())
        else:  # zipped anew, or in the format from before PyTorch 1.6, which has no index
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

    def _records(self) -> set[int]:
        """The bytes at which the archive's uncompressed members start."""
        try:
            with zipfile.ZipFile(self.path) as archive:
                headers = [
                    item.header_offset for item in archive.infolist() if item.compress_type == zipfile.ZIP_STORED
                ]
        except zipfile.BadZipFile:
            return set()
        return {at + _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack(self._bytes(at, _ZIP_HEADER.size))) for at in headers}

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
