"""DeepSpeed's checkpoint JSON for inference: a list of files, and what kind they are."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardwise.errors import ConfigError, ModelError
from shardwise.storage import read_json

_KEYS = ("type", "checkpoints", "version", "base_dir", "parallelization", "tp_size", "mp_size", "dtype")


@dataclass(frozen=True)
class FileList:
    path: Path  # what messages call the checkpoint
    files: list[Path]
    megatron: bool
    version: float | None = None


def read_file_list(given: Path | Mapping[str, Any], base_dir: str | os.PathLike[str] | None) -> FileList:
    """A dictionary is the caller's own and may name any file. A JSON file only those in its folder or `base_dir`."""
    content, title = (read_json(given), str(given)) if isinstance(given, Path) else (given, "The checkpoint dictionary")
    kind, names = content.get("type"), content.get("checkpoints")
    if not isinstance(kind, str) or kind.lower() not in ("ds_model", "bloom", "megatron"):
        found = 'has no "type"' if kind is None else f'has the "type" {kind!r}'
        raise ConfigError(f'{title} {found}. Give "ds_model" or "bloom" for whole tensors, or "Megatron" for slices.')
    megatron, parallelization = kind.lower() == "megatron", content.get("parallelization") or "pp"
    if parallelization not in ("pp", "tp"):
        raise ConfigError(f'{title} has the "parallelization" {parallelization!r}. Give "pp" or "tp".')
    if isinstance(names, Mapping) or (parallelization == "tp" and not megatron):
        raise ConfigError(
            f"{title} lists slices as DeepSpeed's save_mp_checkpoint_path writes them, in the layout of the modules "
            "that it injected, which the files do not record. Give the checkpoint that they were made from: each rank "
            "reads only its own part of it."
        )
    if not isinstance(names, list | tuple) or not names or not all(map(_is_name, names)):
        raise ConfigError(f'{title} needs "checkpoints", a list of file names such as ["model-00001.bin"].')
    if unknown := [repr(key) for key in content if key not in _KEYS]:
        warnings.warn(f"{title} has keys that mean nothing: {', '.join(unknown)}.", stacklevel=3)
    own_base = content.get("base_dir") or None
    if own_base is not None and not _is_name(own_base):
        raise ConfigError(f'{title} has the "base_dir" {own_base!r}. Give the name of a folder.')
    if isinstance(given, Path):
        files = _confined(names, given, base_dir, own_base)
    else:
        files = [Path(os.path.expanduser(base_dir or own_base or ""), os.path.expanduser(name)) for name in names]
    _check_files(files, title)
    for key in ("tp_size", "mp_size") if megatron else ():
        if _number(content, key, title) not in (None, 0, len(files)):
            raise ConfigError(f'{title} has "{key}": {content[key]}, but {len(files)} file(s). List one for each rank.')
    version = _number(content, "version", title) if megatron else None
    return FileList(given if isinstance(given, Path) else files[0], files, megatron, version)


def _is_name(name: Any) -> bool:
    return isinstance(name, str | os.PathLike) and bool(os.fspath(name)) and "\0" not in str(name)


def _number(content: Mapping[str, Any], key: str, title: str) -> float | None:
    value = content.get(key)
    try:
        if isinstance(value, bool):
            raise TypeError
        return None if value is None else float(value)
    except (TypeError, ValueError, OverflowError):
        raise ConfigError(f'{title} has the "{key}" {value!r}. Give a number.') from None


def _confined(names: Sequence[str], path: Path, base_dir: str | os.PathLike[str] | None, own: str | None) -> list[Path]:
    """Names are judged and not where links lead: in the hub's cache every file is a link to elsewhere."""
    folder = os.path.abspath(path.parent)
    if base_dir:
        roots = [os.path.abspath(os.path.expanduser(base_dir)), folder]
        starts = roots[:1]
    else:  # DeepSpeed starts from the working directory, so its users' files may count on that
        roots, starts = [folder], [os.path.join(start, own or "") for start in (folder, os.getcwd())]
    roots += [os.path.realpath(root) for root in roots]
    files = []
    for name in names:
        places = [Path(os.path.normpath(os.path.join(start, name))) for start in starts]
        inside = [place for place in places if any(map(place.is_relative_to, roots))]
        if not inside:
            raise ConfigError(
                f"{path} names {places[0]}, which is outside {roots[0]}. "
                "If the file is meant, pass a folder that holds it as base_dir= to init_inference."
            )
        files.append(next(filter(os.path.isfile, inside), inside[0]))
    return files


def _check_files(files: Sequence[Path], title: str) -> None:
    for index, file in enumerate(files):
        if not os.path.isfile(file):
            raise ModelError(f"{title} names {file}, which is not a file. Correct the name, or base_dir.")
        if file in files[:index]:
            raise ConfigError(f"{title} names {file} twice. List each file once.")
