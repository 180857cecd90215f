"""What a run has finished, in a folder: it takes no memory there, and the next run goes on from it."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from filelock import lock_descriptor
from torch import Tensor

from shardwise.errors import ConfigError, ModelError
from shardwise.quant.calibrated.streaming.ranks import Ranks
from shardwise.quant.folder import checksum
from shardwise.storage import SafetensorsReader, SafetensorsWriter, TensorSpec, read_json
from shardwise.storage.durable import writing
from shardwise.storage.publishing import write_record

_INDEX = "index.json"  # written after each entry, with its checksum


class Journal:
    """Entries of named tensors, each of which follows from those before it. Rank 0 writes, and all ranks read."""

    def __init__(self, folder: Path, key: str, ranks: Ranks, entries: dict[str, str], is_fresh_start: bool) -> None:
        self.folder, self._key, self._ranks, self.entries = folder, key, ranks, entries
        self.is_fresh_start = is_fresh_start  # another job's entries were dropped

    def save(self, entry: str, tensors: Mapping[str, Tensor]) -> None:
        """Collective."""
        digest = None
        if not self._ranks.rank:
            specs = {name: TensorSpec.of(each) for name, each in tensors.items()}
            with SafetensorsWriter(path := _path(self.folder, entry), specs) as file:
                for name, each in tensors.items():
                    file.write(name, each)
            with writing(path):
                _write_index(self.folder, self._key, self.entries | {entry: (digest := _checksum(path))})
        self.entries[entry] = self._ranks.from_first(digest)

    def read(self, entry: str, prefix: str = "") -> dict[str, Tensor]:
        """Its tensors whose names begin so."""
        with SafetensorsReader(_path(self.folder, entry)) as file:
            return {name: file.read(name) for name in file.specs if name.startswith(prefix)}

    def remove(self) -> None:
        """On rank 0, once the result is written."""
        shutil.rmtree(self.folder, ignore_errors=True)


@contextmanager
def open_journal(folder: Path, key: str, ranks: Ranks) -> Iterator[Journal]:
    """Collective. Only the entries of a job with the same `key` are kept. If none is saved, no folder is left."""
    with ExitStack() as stack:
        found = None
        with ranks.together("opening the saved work"):
            if not ranks.rank:
                stack.enter_context(_held(folder))
                with writing(folder):
                    found = _sound_entries(folder, key)
        journal = Journal(folder, key, ranks, *ranks.from_first(found))
        with ranks.together("finding the saved work"):
            if not (folder / _INDEX).exists():
                raise ConfigError(f"Rank {ranks.rank} cannot see {folder}. Give an --out that all hosts share.")
        yield journal


@contextmanager
def _held(folder: Path) -> Iterator[None]:
    """The system drops the lock when the process ends, however it ends."""
    made = list(takewhile(lambda each: not os.path.lexists(each), folder.absolute().parents))
    with ExitStack() as stack:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW))
        with suppress(OSError):  # the file system has no such locks
            if not lock_descriptor(descriptor, blocking=False):
                raise ConfigError(f"Another command is working in {folder}. Wait for it, or choose another --out.")
        try:
            yield
        finally:
            if not any(folder.glob("*.safetensors")):
                shutil.rmtree(folder, ignore_errors=True)
                for parent in made:
                    with suppress(OSError):
                        parent.rmdir()  # if it is still empty


def _sound_entries(folder: Path, key: str) -> tuple[dict[str, str], bool]:
    """Those before the first damaged one, and whether another job's were there. All other files go."""
    index = {}
    with suppress(ModelError):
        index = read_json(folder / _INDEX)
    listed = index.get("entries")
    ours = listed.items() if index.get("key") == key and isinstance(listed, dict) else ()
    entries = dict(takewhile(lambda each: _is_sound(_path(folder, each[0]), each[1]), ours))
    _write_index(folder, key, entries)
    for path in set(folder.glob("*.safetensors")) - {_path(folder, entry) for entry in entries}:
        path.unlink()
    return entries, bool(listed) and index.get("key") != key


def _path(folder: Path, entry: str) -> Path:
    return folder / f"{entry}.safetensors"


def _is_sound(path: Path, digest: str) -> bool:
    return path.is_file() and _checksum(path) == digest


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return checksum(file.fileno())


def _write_index(folder: Path, key: str, entries: dict[str, str]) -> None:
    write_record(folder / _INDEX, json.dumps({"key": key, "entries": entries}, indent=1), folder / f"{_INDEX}.new")
