"""A model's weights as one set of tensors, in whichever files its folder has them."""

from pathlib import Path, PureWindowsPath

import torch

from shardwise.errors import ModelError
from shardwise.layout import Box
from shardwise.storage.jsonfile import read_json
from shardwise.storage.pickled import PickledReader
from shardwise.storage.safetensors import SafetensorsReader
from shardwise.storage.tensorfile import TensorFile
from shardwise.storage.tensors import Tensors

SAFETENSORS, SAFETENSORS_INDEX = "model.safetensors", "model.safetensors.index.json"
FORMATS = ((SAFETENSORS, SAFETENSORS_INDEX), ("pytorch_model.bin", "pytorch_model.bin.index.json"))  # best first
QUANTIZED_FILES = ("quantized_config.json", "quantized.safetensors")


def find_weights(folder: Path) -> Path | None:
    """The file or the index to read, in transformers' order of preference."""
    return next((folder / name for names in FORMATS for name in names if (folder / name).is_file()), None)


def read_index(path: Path) -> dict[str, str]:
    """Which file of the index's folder holds each tensor."""
    files = read_json(path).get("weight_map")
    if not isinstance(files, dict) or not files or not all(isinstance(file, str) for file in files.values()):
        raise ModelError(f'{path} has no "weight_map" from tensor names to file names. Download it again.')
    for file in set(files.values()):
        # Judge the name and not where it resolves to: in the hub's cache every file is a link to elsewhere.
        name = PureWindowsPath(file)  # knows both kinds of slash, and drives
        if name.anchor or ".." in name.parts or not name.parts or "\0" in file:
            raise ModelError(f"{path} names {file!r}, which is not in its folder. Use an index with plain file names.")
    return files


class WeightFiles(Tensors):
    """The tensors of a folder, an index or a single file. Opening checks every file, and reads no values."""

    def __init__(self, path: Path) -> None:
        found = find_weights(path) if path.is_dir() else path
        if found is None:
            wanted = ", ".join(name for names in FORMATS for name in names)
            raise ModelError(f"{path} has no weights: none of {wanted}. Name a model's folder, or its weights file.")
        self.path = found
        self._files: dict[str, TensorFile] = {}
        try:
            if found.suffix == ".json":
                self._homes = {name: self._shard(name, file) for name, file in read_index(found).items()}
            else:
                self._homes = dict.fromkeys(self._open(found.name).specs, self._open(found.name))
        except BaseException:
            self.close()
            raise
        self.specs = {name: file.specs[name] for name, file in self._homes.items()}

    def close(self) -> None:
        for file in self._files.values():
            file.close()

    def read_into(self, name: str, box: Box, out: torch.Tensor) -> None:
        self._homes[name].read_into(name, box, out)

    def _open(self, name: str) -> TensorFile:
        if name not in self._files:
            reader = SafetensorsReader if name.endswith(".safetensors") else PickledReader
            self._files[name] = reader(self.path.parent / name)
        return self._files[name]

    def _shard(self, name: str, file: str) -> TensorFile:
        shard = self._open(file)
        if name not in shard.specs:
            raise ModelError(f"{self.path} places {name} in {file}, which does not hold it. Download both again.")
        return shard
