"""Writes a quantized folder. Nothing can be opened as a model until all of it is on the disk."""

from __future__ import annotations

import fcntl
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from shardwise.errors import ConfigError
from shardwise.formats import Packed
from shardwise.quant.contents import Item
from shardwise.quant.folder import KIND, MANIFEST, VERSION, WEIGHTS, Entry, checksum, is_quantized_folder
from shardwise.quant.moq.runs import Runs, RunsItem
from shardwise.storage import SafetensorsWriter, TensorSpec
from shardwise.storage.durable import sync
from shardwise.storage.folder import find_weights
from shardwise.storage.safetensors import writing

_STAGING = ".quantize-in-progress"
_CACHE_LINE = 64


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A hidden folder inside `folder`, which one writer has at a time. A failure leaves nothing behind."""
    staging, is_new = folder / _STAGING, not os.path.lexists(folder)
    with writing(folder), ExitStack() as stack:
        folder.mkdir(parents=True, exist_ok=True)
        stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"Another command is writing to {folder}. Wait for it, or choose another.") from None
        except OSError:  # the file system has no such locks
            pass
        try:
            shutil.rmtree(staging, ignore_errors=True)  # left by a killed writer
            staging.mkdir()
            yield staging
        finally:
            shutil.rmtree(staging, ignore_errors=True)
            with suppress(OSError):
                if is_new:
                    folder.rmdir()  # if it is still empty
        sync(folder)


def check_destination(folder: Path) -> None:
    """Only an earlier quantized model is replaced."""
    with writing(folder):
        taken = folder.is_dir() and any(path.suffix != ".gguf" for path in folder.glob("[!.]*"))
    if taken and (not is_quantized_folder(folder) or find_weights(folder) is not None):
        raise ConfigError(f"{folder} holds other files, which could be replaced. Choose an empty or a new folder.")


def write_folder(
    folder: Path, items: Mapping[str, Item], write_small_files: Callable[[Path], None], stale: Iterable[str] = ()
) -> int:
    """Returns the bytes of the weights. `stale` has patterns for the small files of a model that is replaced."""
    check_destination(folder)
    return replace_folder(folder, items, write_small_files, stale)


def replace_folder(
    folder: Path, items: Mapping[str, Item | RunsItem], write_small_files: Callable[[Path], None], stale: Iterable[str]
) -> int:
    """The same, whatever the folder holds."""
    with staged(folder) as staging:
        write_small_files(staging)
        _write_weights(staging, items)
        size, files = (staging / WEIGHTS).stat().st_size, [path for path in staging.rglob("*") if path.is_file()]
        for path in files:
            sync(path)
        for path in (folder / MANIFEST, *(path for pattern in stale for path in folder.glob(pattern))):
            path.unlink(missing_ok=True)
        sync(folder)
        for path in sorted(files, key=lambda path: (path.name == MANIFEST, path.name != WEIGHTS)):
            place = folder / path.relative_to(staging)
            place.parent.mkdir(exist_ok=True)
            path.replace(place)  # a process that has mapped the old weights keeps them
    return size


def _write_weights(folder: Path, items: Mapping[str, Item | RunsItem]) -> None:
    specs: dict[str, TensorSpec] = {}
    for name, (spec, _) in items.items():
        specs |= {name: spec} if isinstance(spec, TensorSpec) else spec.specs(name)
    with SafetensorsWriter(folder / WEIGHTS, specs, alignment=_CACHE_LINE) as file:
        for name, item in items.items():
            if isinstance(made := item.make(), Packed | Mapping):
                for part, tensor in (made.tensors() if isinstance(made, Packed) else made).items():
                    file.write(f"{name}.{part}", tensor)
            else:
                file.write(name, made)
    with (folder / WEIGHTS).open("rb") as written:
        manifest: dict[str, Any] = {"format": KIND, "version": VERSION, "xxh3_64": checksum(written.fileno())}
    manifest["matrices"] = {name: spec.to_json() for name, (spec, _) in items.items() if isinstance(spec, Entry)}
    if runs := {name: spec.to_json() for name, (spec, _) in items.items() if isinstance(spec, Runs)}:
        manifest["runs"] = runs
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")
