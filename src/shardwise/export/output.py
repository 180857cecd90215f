"""Writes a quantized model in any of the formats, and tells beforehand whether that can work."""

from __future__ import annotations

import glob
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from shardwise.config import did_you_mean
from shardwise.errors import ConfigError, ModelError
from shardwise.export.digest import origin_of, origin_of_gguf
from shardwise.export.model import ExportedModel
from shardwise.export.writers.compressed_tensors import formats_of, fused, warn_if_unloadable, write_compressed
from shardwise.export.writers.quantized import write_quantized
from shardwise.materialize import Source
from shardwise.models import COMPANION_FILES, Companions
from shardwise.quant.folder import WEIGHTS
from shardwise.quant.restrictions import Restrictions
from shardwise.quant.targets import Target
from shardwise.storage.destination import Destination, FolderRecord
from shardwise.storage.durable import writing
from shardwise.storage.folder import SAFETENSORS
from shardwise.storage.publishing import publish, staged

Name = str | os.PathLike[str]

FORMATS = ("shardwise", "gguf", "compressed-tensors")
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

    @property
    def unfinished(self) -> Path:
        """A hidden folder for the blocks that are done."""
        return self.weights.with_name(f".{self.weights.name}.unfinished")

    def of(
        self, model: nn.Module, weights: Source | None = None, advance: Callable[[int], None] | None = None
    ) -> QuantizedOutput:
        """With the origin of a model in floats, and checked. With `weights`, the model may be on meta."""
        (output := replace(self, origin=origin_of(model, weights, advance))).check()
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

    def left_out(self, model: Any) -> set[str]:
        """The parameters that this format does not hold."""
        if self.format != "gguf":
            return set()
        from shardwise.export.writers.gguf import left_out

        return left_out(model)

    def check_model(self, model: nn.Module, companions: Companions) -> None:
        """What the format needs beside the weights, such as GGUF's tokenizer."""
        if hasattr(model, "peft_config"):
            raise ModelError("A quantized model's files hold no adapter. Call merge_and_unload() before quantizing.")
        if self.format == "gguf":
            from shardwise.export.writers.gguf import check_tokenizer

            check_tokenizer(model, _tokenizer_of(companions))
        elif self.format == "compressed-tensors":
            warn_if_unloadable(model)

    def write(self, model: ExportedModel, companions: Companions) -> None:
        self.check()
        if self.format == "gguf":
            from shardwise.export.writers.gguf import write_gguf

            tokenizer = _tokenizer_of(companions)
            with staged(self.path.parent) as staging:
                write_gguf(model, staging / self.path.name, tokenizer, self.origin or "")
                publish(staging, self.path.parent, [each.name for each in self.reports], self.check)
            return
        destination = self._destination()
        earlier = map(glob.escape, (destination.own_record() or FolderRecord()).files)
        stale = [REPORT_JSON, REPORT_PICTURE, *earlier, *(COMPANION_FILES if self.overwrite else ())]
        with destination.replacing(stale) as staging:
            model.write_configs(staging)
            companions.copy_to(staging)
            (write_quantized if self.format == "shardwise" else write_compressed)(model, staging)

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


def check_format(format: str) -> None:
    if format not in FORMATS:
        raise ConfigError(
            f"The format is {format!r}, and not one of {', '.join(FORMATS)}. {did_you_mean(str(format), FORMATS)}"
        )


def restrictions_for(format: str, model: nn.Module, targets: Sequence[Target]) -> Restrictions:
    """Raises for a model that the format cannot hold. The model may be on meta."""
    check_format(format)
    if format == "gguf":
        from shardwise.export.writers.gguf import formats_of as types_of

        return Restrictions(types_of(model, targets), format=format, mixes_tables=True, rounds_inputs=True)
    if format == "compressed-tensors":
        return Restrictions(formats_of(model, targets), fused(targets), format)
    return Restrictions()


def _tokenizer_of(companions: Companions) -> Any:
    if not companions.has_tokenizer:
        raise ModelError(
            "GGUF holds a tokenizer too, and there is none where this model was loaded from. Save one there, or run "
            "`shardwise quantize` with --tokenizer MODEL."
        )
    return companions.tokenizer()
