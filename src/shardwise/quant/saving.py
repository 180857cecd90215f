"""Writes a quantized model in any of the formats, and tells beforehand whether that can work."""

from __future__ import annotations

import copy
import os
import shutil
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.errors import ConfigError, ModelError
from shardwise.formats import Packed
from shardwise.materialize.conversion import is_transformers_model
from shardwise.materialize.slots import slots_of
from shardwise.nn.quantized_weight import QuantizedWeight
from shardwise.quant.compressed_tensors import is_compressed_folder, write_compressed
from shardwise.quant.contents import Item
from shardwise.quant.folder import Entry
from shardwise.quant.restrictions import check_format
from shardwise.quant.writing import check_destination, write_folder
from shardwise.storage import TensorSpec, resolve_folder
from shardwise.storage.folder import TOKENIZER_FILES
from shardwise.storage.safetensors import writing

Name = str | os.PathLike[str]

REPORT_JSON, REPORT_PICTURE = "quantization-report.json", "quantization-report.png"
_TOKENIZER_FILES = (*TOKENIZER_FILES, "additional_chat_templates/*.jinja")
_VOCABULARIES = ("tokenizer.json", "vocab.*", "*.model")


def holds_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _VOCABULARIES)


def destination(out: Name, format: str) -> Path:
    """The folder, or for GGUF the file."""
    if not isinstance(out, str | os.PathLike):
        raise ConfigError(f"out= takes the name of a folder, not a {type(out).__name__}.")
    path = Path(out).expanduser()
    return path / "model.gguf" if format == "gguf" and (path.suffix != ".gguf" or os.path.isdir(path)) else path


def report_paths(out: Name, format: str) -> tuple[Path, Path]:
    """Of the JSON and of the picture. Several GGUF files may share a folder."""
    path = destination(out, format)
    if format == "gguf":
        return path.with_name(f"{path.stem}.{REPORT_JSON}"), path.with_name(f"{path.stem}.{REPORT_PICTURE}")
    return path / REPORT_JSON, path / REPORT_PICTURE


def check_out(out: Name, format: str, model: nn.Module | None = None, tokenizer: Path | None = None) -> None:
    """Writes nothing. With `model`, it also checks what else the format needs, such as GGUF's tokenizer."""
    check_format(format)
    path = destination(out, format)
    folder = path.parent if format == "gguf" else path
    with writing(folder):
        nearest = next(each for each in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(each))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            cause = "you may not write into it" if nearest.is_dir() else "it is not a folder"
            raise ConfigError(f"Cannot write to {out}, because of {nearest}: {cause}. Choose another place.")
        if format == "gguf" and path.is_dir():
            raise ConfigError(f"Cannot write to {path}: it is a folder. Choose another place.")
        if format == "shardwise":
            check_destination(folder)
        elif format != "gguf" and any(folder.glob("[!.]*")) and not is_compressed_folder(folder):
            raise ConfigError(f"{folder} holds other files, which could be replaced. Choose an empty or a new folder.")
    if model is not None and hasattr(model, "peft_config"):
        raise ModelError("A quantized model's files hold no adapter. Call merge_and_unload() before quantizing.")
    if model is not None and format == "gguf":
        from shardwise.quant.gguf import check_tokenizer

        check_tokenizer(model, _load_tokenizer(tokenizer or _own_tokenizer(model)))


def save(
    model: nn.Module, out: Name, format: str, tokenizer: Path | None = None, dtype: torch.dtype | None = None
) -> tuple[Path, int]:
    """Writes a model whose weights are packed. Returns where, and the bytes of the file with the weights.

    `tokenizer` is a folder with its files; by default, the one that the model was loaded from.
    A model that was widened from `dtype` gets that back, in each tensor that loses nothing by it.
    """
    items = {}
    for slot in slots_of(model):
        if isinstance(weight := slot.tensor, QuantizedWeight):
            packed = weight.matrix.packed
            entry = Entry(packed.format, packed.shape, weight.transposed)
            items[slot.names[0]] = Item(entry, partial(Packed.map, packed, Tensor.cpu))
        elif slot.saved_names:
            spec = TensorSpec(tuple(weight.shape), _narrowest(weight, dtype))
            items[slot.saved_names[0]] = Item(spec, partial(weight.detach().to, "cpu", spec.dtype))
    return write(model, items, out, format, tokenizer or _own_tokenizer(model), dtype)


def write(
    model: Any,
    items: Mapping[str, Item],
    out: Name,
    format: str,
    tokenizer: Path | None,
    dtype: torch.dtype | None = None,
) -> tuple[Path, int]:
    """`items` has the tensors, so `model` may be on meta."""
    check_out(out, format)
    path = destination(out, format)
    if format == "gguf":
        from shardwise.quant.gguf import write_gguf

        size = write_gguf(path, model, _load_tokenizer(tokenizer), items)
        with writing(path):
            for earlier in report_paths(out, format):
                earlier.unlink(missing_ok=True)
        return path, size
    small_files = partial(_write_small_files, model, tokenizer, dtype)
    stale = (*_TOKENIZER_FILES, "generation_config.json", REPORT_JSON, REPORT_PICTURE)
    if format == "shardwise":
        return path, write_folder(path, items, small_files, stale)
    return path, write_compressed(path, model, items, small_files, stale)


def _narrowest(tensor: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    if dtype is None or not tensor.is_floating_point():
        return tensor.dtype
    pieces = tensor.detach().flatten().split(1 << 20)
    return dtype if all(torch.equal(piece.to(dtype).to(piece.dtype), piece) for piece in pieces) else tensor.dtype


def _own_tokenizer(model: Any) -> Path | None:
    if not is_transformers_model(model) or not model.name_or_path:
        return None
    try:
        folder = resolve_folder(model.name_or_path, weights=False)
    except ModelError:  # the model has outlived its files
        return None
    return folder if holds_tokenizer(folder) else None


def _load_tokenizer(folder: Path | None) -> Any:
    if folder is None:
        raise ModelError(
            "GGUF holds a tokenizer too, and there is none where this model was loaded from. Save one there, or run "
            "`shardwise quantize` with --tokenizer MODEL."
        )
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # transformers and tokenizers raise many kinds, bare Exception among them
        raise ModelError(f"Cannot read the tokenizer in {folder}: {error} Save it there again.") from error


def _write_small_files(model: Any, tokenizer: Path | None, dtype: torch.dtype | None, folder: Path) -> None:
    if is_transformers_model(model):
        config = copy.deepcopy(model.config)
        config.architectures, config.dtype = [type(model).__name__], dtype or model.dtype
        config.to_json_file(folder / "config.json")
        if model.can_generate():
            model.generation_config.to_json_file(folder / "generation_config.json")
    if tokenizer is not None:
        for path in {path for pattern in _TOKENIZER_FILES for path in tokenizer.glob(pattern) if path.is_file()}:
            (place := folder / path.relative_to(tokenizer)).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, place)
