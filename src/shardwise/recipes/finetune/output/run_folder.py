"""Whose `--out` is: nobody's, this run's, or somebody else's, which only `--overwrite` may change."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardwise.checkpoint.native.publication import remove_checkpoints
from shardwise.errors import ConfigError
from shardwise.recipes.finetune.checkpoints import newest_record
from shardwise.recipes.finetune.continuity import Record, Taken, Terms, check_continuation
from shardwise.recipes.finetune.output.lock import LOCK
from shardwise.recipes.finetune.output.metrics import LINES, is_our_record
from shardwise.recipes.finetune.output.model_folder import ModelFolder
from shardwise.storage.location import Location, as_location

_LOGS = (".log", ".out", ".err")  # a job's output is often sent into its folder before the command starts


@dataclass(frozen=True)
class Found:
    record: Record | None  # of the run to go on with
    exported: Any  # where the model in the folder came from, if it is whole
    in_the_way: tuple[Location, ...]  # the folders that `--overwrite` empties


@dataclass(frozen=True)
class RunFolder:
    path: Path
    overwrite: bool = False
    inputs: tuple[Path, ...] = ()  # what the command reads, which may lie in the folder
    elsewhere: str | None = None  # `--checkpoints`

    @property
    def checkpoints(self) -> Location:
        place = as_location(self.elsewhere) if self.elsewhere else self.path / "checkpoints"
        return place.absolute() if isinstance(place, Path) else place  # or the engine would expand a folder named "~"

    def survey(self, terms: Terms | None = None) -> Found:
        """Changes nothing, and raises unless the command may go on. With no `terms`, any run counts as its own."""
        record, exported, in_the_way = None, None, list[Location]()
        try:
            record = newest_record(self.checkpoints)
            if record and terms:
                check_continuation(record, terms, self.path)
        except Taken:
            if not self.overwrite:
                raise
            record = None
            in_the_way.append(self.checkpoints)
        try:
            exported = ModelFolder(self.path).check(resuming=record is not None)
        except Taken:
            if not self.overwrite:
                raise
            in_the_way.append(self.path / "model")
        if not (record or self.overwrite or self._was_begun()) and (other := next(self._others(), None)):
            raise Taken(
                f"{self.path} is no folder of `shardwise train`: it holds {other.relative_to(self.path)}. Choose "
                f"another --out, or give --overwrite, which replaces any {LINES}, model/ and checkpoints/ in it."
            )
        for folder in (each for each in in_the_way if isinstance(each, Path)):
            if needed := next((each for each in self.inputs if each.resolve().is_relative_to(folder.resolve())), None):
                raise ConfigError(f"--overwrite would remove {needed}, which this run reads. Choose another --out.")
        return Found(record, exported, tuple(in_the_way))

    def check_writable(self, writes_model: bool) -> None:
        """By writing: the permissions do not tell of a read-only mount, or of a file server that distrusts root."""
        own = [self.path, self.path / "model"] if writes_model else []
        shared = [place, *[self.path] * (not self.elsewhere)] if isinstance(place := self.checkpoints, Path) else []
        for folder in filter(os.path.lexists, [*own, *shared]):
            try:
                tempfile.TemporaryFile(dir=folder, prefix=".").close()
            except OSError as error:
                raise ConfigError(
                    f"cannot write to {folder}: {error.strerror}. Mend that, or copy {self.path} to another place and "
                    "give that as --out."
                ) from error

    def _was_begun(self) -> bool:
        """Whether a run was here that ended before its first checkpoint."""
        return (self.path / LOCK).exists() and is_our_record(self.path / LINES)

    def _others(self) -> Iterator[Path]:
        inputs = {each.resolve() for each in self.inputs}
        for parent, folders, files in os.walk(self.path):
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            for path in (Path(parent, name) for name in sorted(files) if not name.startswith(".")):
                if path.suffix not in _LOGS and path.resolve() not in inputs:
                    yield path


def empty(folder: Location, only_checkpoints: bool) -> None:
    """The folder itself stays, as it may be a link to another disk."""
    if only_checkpoints or not isinstance(folder, Path):
        remove_checkpoints(folder)
        return
    try:
        for path in list(folder.iterdir()):
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
    except OSError as error:
        raise ConfigError(f"cannot empty {folder}: {error.strerror}. Remove it, or choose another --out.") from error
