"""A folder that a model is written into, and whose model it holds. A hidden record names the writer and its files."""

import json
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from xxhash import xxh3_128

from shardwise.errors import ConfigError, ModelError
from shardwise.storage.durable import writing
from shardwise.storage.jsonfile import read_json
from shardwise.storage.publishing import ENTRIES, files_in, publish, staged, write_record

RECORD = ".shardwise.json"
_WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors", "adapter_model.safetensors", "quantized.safetensors")
_PICKLES = ("pytorch_model*.bin", "pytorch_model.bin.index.json", "adapter_model.bin")
_CONFIGS = ("config.json", "generation_config.json")
_SAMPLES, _SAMPLE_BYTES = 1024, 1 << 16


@dataclass
class FolderRecord:
    owner: str | None = None
    files: dict[str, list[str]] = field(default_factory=dict)  # by name, the fingerprints that it may have
    facts: dict[str, Any] = field(default_factory=dict)  # whatever the writer wants to know next time


@dataclass
class Destination:
    """Replaces only what the same `owner` wrote, unless told to `overwrite`. Files that are no part of a model stay.

    With no owner, the record is removed at the end, so only an unfinished model is replaced.
    """

    folder: Path
    owner: str | None = None
    overwrite: bool = False
    switch: str = "overwrite=True"  # how the user asks for that
    vouched: Collection[str] = ()  # files that the caller knows to belong with the new model
    facts: dict[str, Any] = field(default_factory=dict)  # for the new record

    @property
    def remedy(self) -> str:
        place = "--out" if self.switch.startswith("--") else "folder"
        return f"Choose another {place}, or pass {self.switch} to replace it."

    def record(self) -> FolderRecord | None:
        """None if there is none, or it cannot be read."""
        with suppress(ModelError):
            content = read_json(self.folder / RECORD)
            files, facts = content.get("files"), content.get("facts")
            if isinstance(files, dict) and isinstance(facts, dict):
                sound = {name: prints for name, prints in files.items() if isinstance(prints, list)}
                return FolderRecord(content.get("owner"), {n: p for n, p in sound.items() if self._has(n)}, facts)
        return None

    def own_record(self) -> FolderRecord | None:
        """Also that of a writer who was killed before there was a model to read."""
        record = self.record()
        whole = record is not None and any(Path(name).name in ENTRIES for name in record.files)
        return None if record is None or (whole and record.owner != self.owner) else record

    def other_model(self) -> Path | None:
        """A file of a model that is not the owner's."""
        with writing(self.folder):
            own = self.own_record()
            if own is None:
                recorded = [name for name in (self.record() or FolderRecord()).files if Path(name).name in ENTRIES]
                names = [*self._find(*_WEIGHTS, *_PICKLES, *ENTRIES), *recorded]
            else:  # the user may have edited its configs
                names = self.foreign(_WEIGHTS) + [name for name in self._find(*ENTRIES) if name not in own.files]
            return next((self.folder / name for name in names if name not in self.vouched), None)

    def foreign(self, patterns: Iterable[str]) -> list[str]:
        """The files that match, and are not as the owner wrote them."""
        with writing(self.folder):
            files = (self.own_record() or FolderRecord()).files
            return [n for n in self._find(*patterns) if n not in files or fingerprint(self.folder / n) not in files[n]]

    def check(self, staging: Path | None = None, stale: Iterable[str] = ()) -> None:
        """Changes nothing. With `staging`, it also refuses to lose a file of the user's to one that waits there."""
        if self.overwrite:
            return
        if (found := self.other_model()) is not None:
            raise ConfigError(f"{found} exists, and is of a model that this run did not write. {self.remedy}")
        if staging is None:
            return
        known = {*(self.own_record() or FolderRecord()).files, *self.vouched, *self._find(*stale)}
        for name in files_in(staging):
            if self._has(name) and name not in known and fingerprint(self.folder / name) != fingerprint(staging / name):
                raise ConfigError(f"{self.folder / name} exists, and this run did not write it. {self.remedy}")

    @contextmanager
    def replacing(self, stale: Collection[str] = ()) -> Iterator[Path]:
        """Gives a folder to write the model into, and then moves its files in. Until then the earlier model stays.

        `stale` has patterns for further files to remove, such as the earlier model's tokenizer.
        """
        self.check()
        with staged(self.folder) as staging:
            yield staging
            self.check(staging, stale)  # writing may have taken hours
            self._publish(staging, stale)

    def _publish(self, staging: Path, stale: Collection[str]) -> None:
        new, earlier, is_own = files_in(staging), self.record() or FolderRecord(), self.other_model() is None
        doomed = set(self._find(*ENTRIES, *_WEIGHTS, *stale)) | set(filter(self._has, new))
        if is_own:
            doomed |= earlier.files.keys() & set(self._find(*_PICKLES, *_CONFIGS))
        else:
            doomed |= {*self._find(*_PICKLES, *_CONFIGS), *earlier.files}
        files = {name: [fingerprint(self.folder / name)] for name in doomed}
        for name in new:
            files.setdefault(name, []).append(fingerprint(staging / name))

        def record(files: dict[str, list[str]]) -> None:
            text = json.dumps(asdict(FolderRecord(self.owner, files, self.facts)), indent=1, sort_keys=True)
            write_record(self.folder / RECORD, text, staging / RECORD)

        in_one_step = set(new).intersection(_WEIGHTS) if is_own else set()  # one file of weights is never missing
        publish(staging, self.folder, doomed - in_one_step, lambda: record(earlier.files | files))
        if self.owner is None:
            (self.folder / RECORD).unlink()
        else:
            kept = {name: prints for name, prints in earlier.files.items() if name not in doomed}
            record(kept | {name: files[name][-1:] for name in new})

    def _find(self, *patterns: str) -> list[str]:
        found = (path for pattern in patterns for path in sorted(self.folder.glob(pattern)))
        return list(filter(self._has, dict.fromkeys(str(path.relative_to(self.folder)) for path in found)))

    def _has(self, name: str) -> bool:
        """False for a name that leads out of the folder, even through a link to another folder."""
        path = self.folder / name
        inside = not Path(name).is_absolute() and ".." not in Path(name).parts and os.path.isfile(path)
        return inside and path.parent.resolve().is_relative_to(self.folder.resolve())


def fingerprint(path: Path) -> str:
    """Of all of a file up to 64 MiB, and of samples spread over a larger one, which tells two models apart."""
    size, digest = path.stat().st_size, xxh3_128()
    with path.open("rb") as file:
        for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
            digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
    return f"{size}:{digest.hexdigest()}"
