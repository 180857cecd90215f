"""Writes a quantized model in any of the formats, and tells beforehand whether that can work."""

from __future__ import annotations

import copy
import glob
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.errors import ConfigError, ModelError
from shardwise.export.digest import origin_of, origin_of_gguf
from shardwise.export.writers.compressed_tensors import warn_if_unloadable, write_compressed
from shardwise.export.writers.quantized import write_weights
from shardwise.formats import Packed
from shardwise.materialize import Source
from shardwise.materialize.conversion import is_transformers_model
from shardwise.materialize.model_tensors import model_tensors
from shardwise.models import COMPANION_FILES, Companions
from shardwise.nn.quantized_weight import QuantizedWeight
from shardwise.quant.contents import Item
from shardwise.quant.folder import WEIGHTS, PackedSpec
from shardwise.quant.restrictions import check_format
from shardwise.storage import TensorSpec
from shardwise.storage.destination import Destination, FolderRecord
from shardwise.storage.durable import writing
from shardwise.storage.folder import SAFETENSORS
from shardwise.storage.publishing import publish, staged

Name = str | os.PathLike[str]

REPORT_JSON, REPORT_PICTURE = "quantization-report.json", "quantization-report.png"
_WEIGHTS = {"shardwise": WEIGHTS, "compressed-tensors": SAFETENSORS}
_OWNER = "quantize "  # and the origin
_SWITCH = "--overwrite (in Python, overwrite=True)"


@dataclass(frozen=True)
class QuantizedOutput:
    """Where a quantized model goes. Unless `overwrite`, it replaces only an earlier result of the same `origin`."""

    out: Name
    format: str = "shardwise"
    overwrite: bool = False
    origin: str | None = None  # of the model in floats; None while that has not been read

    def __post_init__(self) -> None:
        check_format(self.format)
        if not isinstance(self.out, str | os.PathLike):
            raise ConfigError(f"out= takes the name of a folder, not a {type(self.out).__name__}.")

    @property
    def path(self) -> Path:
        """The folder, or for GGUF the file."""
        path = Path(self.out).expanduser()
        is_file = path.suffix == ".gguf" and not os.path.isdir(path)
        return path / "model.gguf" if self.format == "gguf" and not is_file else path

    @property
    def weights(self) -> Path:
        return self.path if self.format == "gguf" else self.path / _WEIGHTS[self.format]

    @property
    def reports(self) -> tuple[Path, Path]:
        """The JSON and the picture. Several GGUF files may share a folder."""
        prefix = f"{self.path.stem}." if self.format == "gguf" else ""
        return self.weights.with_name(prefix + REPORT_JSON), self.weights.with_name(prefix + REPORT_PICTURE)

    def of(self, model: nn.Module, weights: Source | None = None) -> QuantizedOutput:
        """With the origin of a model in floats, and checked. With `weights`, the model may be on meta."""
        (output := replace(self, origin=origin_of(model, weights))).check()
        return output

    def check(self) -> None:
        """Writes nothing."""
        folder = self.weights.parent
        with writing(folder):
            nearest = next(each for each in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(each))
            if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
                cause = "you may not write into it" if nearest.is_dir() else "it is not a folder"
                raise ConfigError(f"Cannot write to {self.out}, because of {nearest}: {cause}. Choose another place.")
            if self.weights.is_dir():
                raise ConfigError(f"Cannot write to {self.weights}: it is a folder. Choose another place.")
            if not self.overwrite and (obstacle := self._obstacle()):
                raise ConfigError(f"{self.path} {obstacle}. Choose a new place, or replace it with {_SWITCH}.")

    def check_model(self, model: nn.Module, companions: Companions) -> None:
        """What the format needs beside the weights, such as GGUF's tokenizer."""
        if hasattr(model, "peft_config"):
            raise ModelError("A quantized model's files hold no adapter. Call merge_and_unload() before quantizing.")
        if self.format == "gguf":
            from shardwise.export.writers.gguf import check_tokenizer

            check_tokenizer(model, _tokenizer_of(companions))
        elif self.format == "compressed-tensors":
            warn_if_unloadable(model)

    def save(self, model: nn.Module, companions: Companions, dtype: torch.dtype | None = None) -> None:
        """Writes a model whose weights are packed.

        A model that was widened from `dtype` gets that back, in each tensor that loses nothing by it.
        """
        items = {}
        for slot in model_tensors(model):
            if isinstance(weight := slot.tensor, QuantizedWeight):
                packed = weight.matrix.packed
                entry = PackedSpec(packed.format, packed.shape, weight.transposed)
                items[slot.names[0]] = Item(entry, partial(Packed.map, packed, Tensor.cpu))
            elif slot.saved_names:
                spec = TensorSpec(tuple(weight.shape), _narrowest(weight, dtype))
                items[slot.saved_names[0]] = Item(spec, partial(weight.detach().to, "cpu", spec.dtype))
        self.write(model, items, companions, dtype)

    def write(
        self, model: Any, items: Mapping[str, Item], companions: Companions, dtype: torch.dtype | None = None
    ) -> None:
        """`items` has the tensors, so `model` may be on meta."""
        self.check()
        if self.format == "gguf":
            self._write_gguf(model, items, _tokenizer_of(companions))
            return
        destination = self._destination()
        earlier = map(glob.escape, (destination.own_record() or FolderRecord()).files)
        stale = [REPORT_JSON, REPORT_PICTURE, *earlier, *(COMPANION_FILES if self.overwrite else ())]
        with destination.replacing(stale) as staging:
            _write_small_files(model, companions, dtype, staging)
            if self.format == "shardwise":
                write_weights(staging, items)
            else:
                write_compressed(staging, model, items)

    def _write_gguf(self, model: Any, items: Mapping[str, Item], tokenizer: Any) -> None:
        from shardwise.export.writers.gguf import write_gguf

        with staged(self.path.parent) as staging:
            write_gguf(staging / self.path.name, model, tokenizer, items, self.origin or "")
            publish(staging, self.path.parent, [each.name for each in self.reports], self.check)

    def _destination(self) -> Destination:
        return Destination(self.path, f"{_OWNER}{self.origin}", self.overwrite, _SWITCH)

    def _obstacle(self) -> str | None:
        if self.format == "gguf":
            if (recorded := origin_of_gguf(self.path)) is None:
                return "exists, and does not say that it is of this model" if os.path.lexists(self.path) else None
            return None if self.origin in (None, recorded) else "holds another model"
        destination = self._destination()
        if (record := destination.record()) is not None and str(record.owner).startswith(_OWNER):
            return "holds another model" if self.origin and destination.other_model() else None
        beside = (".gguf", f".{REPORT_JSON}", f".{REPORT_PICTURE}")  # GGUF files and their reports
        others = [path.name for path in self.path.glob("[!.]*") if not path.name.endswith(beside)]
        return f"holds other files, such as {min(others)}" if others else None


def _narrowest(tensor: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    if dtype is None or not tensor.is_floating_point():
        return tensor.dtype
    pieces = tensor.detach().flatten().split(1 << 20)
    return dtype if all(torch.equal(piece.to(dtype).to(piece.dtype), piece) for piece in pieces) else tensor.dtype


def _tokenizer_of(companions: Companions) -> Any:
    if not companions.has_tokenizer:
        raise ModelError(
            "GGUF holds a tokenizer too, and there is none where this model was loaded from. Save one there, or run "
            "`shardwise quantize` with --tokenizer MODEL."
        )
    return companions.tokenizer()


def _write_small_files(model: Any, companions: Companions, dtype: torch.dtype | None, folder: Path) -> None:
    if is_transformers_model(model):
        config = copy.deepcopy(model.config)
        config.architectures, config.dtype = [type(model).__name__], dtype or model.dtype
        config.to_json_file(folder / "config.json")
        if model.can_generate():
            model.generation_config.to_json_file(folder / "generation_config.json")
    companions.copy_to(folder)
