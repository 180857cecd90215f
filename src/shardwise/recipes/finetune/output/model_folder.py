"""A run's `model/`, and a record beside it of the files that the command wrote there. It replaces no others."""

import hashlib
import json
import secrets
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from shardwise.errors import ModelError
from shardwise.models.adapters import find_adapter_weights
from shardwise.recipes.finetune.continuity import Taken
from shardwise.recipes.finetune.output.card import CARD
from shardwise.storage import WeightFiles, read_json
from shardwise.storage.destination import RECORD
from shardwise.storage.durable import writing
from shardwise.storage.folder import find_weights
from shardwise.storage.publishing import files_in, publish, withdraw, write_record


class ModelFolder:
    def __init__(self, out: Path) -> None:
        self.path = out / "model"
        # Inside, as `model` may be a link to another disk. A job that has lost the folder never meets another's.
        self.staging = self.path / f".next-{secrets.token_hex(4)}"
        self._record = out / ".model-files.json"

    def check(self, resuming: bool) -> Any:
        """Raises unless the folder may be written. Returns what `publish` was told of it, if it is still whole."""
        present = _files_in(self.path)
        if not present:
            return None
        origin, written = self._read_record()
        if not resuming or not written:
            why = "has no checkpoint to go on from" if written else "is not from this run"
            raise Taken(
                f"{self.path} exists and {why}, and training would replace it. Choose another --out, or give "
                "--overwrite to remove it."
            )
        changed = {name for name in present & written.keys() if _digest(self.path / name) != written[name]}
        changed |= {weights.name for weights in self._weights() if weights.name not in written}
        if changed and (not all(name.endswith(".safetensors") for name in changed) or self._weights_open()):
            raise Taken(
                f"{self.path / min(changed)} is not the file that this run wrote, and going on would replace it. "
                f"Move {self.path} away, or give --overwrite to remove it."
            )
        return None if changed or written.keys() - present else origin

    def add_card(self, text: str) -> None:
        """Unless the user has written one of their own."""
        if CARD in self._read_record()[1] or not (self.path / CARD).exists():
            with writing(self.staging / CARD):
                (self.staging / CARD).write_text(text, encoding="utf-8")

    def clear_staging(self) -> None:
        shutil.rmtree(self.staging, ignore_errors=True)

    def clear_leftovers(self) -> None:
        """Of jobs that were killed."""
        for staging in self.path.glob(".next*"):
            shutil.rmtree(staging, ignore_errors=True)

    def publish(self, origin: Any, check_held: Callable[[], None]) -> None:
        """Moves the staged files in. Wherever it is cut short, each file in the folder is as the record says."""
        check_held()
        self.check(resuming=True)  # training may have taken days since the last look
        (self.staging / RECORD).unlink(missing_ok=True)  # the engine's: this folder's record lies beside it
        files = {name: _digest(self.staging / name) for name in files_in(self.staging)}
        old = self._read_record()[1]
        if foreign := [name for name in files if name not in old and (self.path / name).exists()]:
            raise Taken(f"{self.path / foreign[0]} is not from this run. Move it away, and run again.")

        def commit() -> None:
            check_held()
            withdraw(self.path, old)
            write_record(
                self._record, json.dumps({"origin": origin, "files": files}), self._record.with_suffix(".part")
            )

        publish(self.staging, self.path, commit=commit)
        self.clear_staging()

    def _read_record(self) -> tuple[Any, dict[str, str]]:
        with suppress(ModelError):
            record = read_json(self._record)
            if isinstance(files := record.get("files"), dict) and all(map(_is_inside, files)):
                if CARD in files and (self.path / CARD).is_file() and _digest(self.path / CARD) != files[CARD]:
                    del files[CARD]  # it is there to be edited, and is then the user's
                return record.get("origin"), files
        return None, {}

    def _weights(self) -> list[Path]:
        return list(filter(None, (find_weights(self.path), find_adapter_weights(self.path))))

    def _weights_open(self) -> bool:
        """Weights that do not open are damaged, and nobody's work."""
        try:
            WeightFiles(next(iter(self._weights()), self.path)).close()
        except ModelError:
            return False
        return True


def _files_in(folder: Path) -> set[str]:
    """Not hidden ones, such as a write leaves if it is cut short. Chat templates may lie in a subfolder."""
    paths = (path for top in folder.glob("[!.]*") for path in (top, *top.rglob("*")))
    return {str(path.relative_to(folder)) for path in paths if not path.is_dir()}


def _is_inside(name: str) -> bool:
    return not Path(name).is_absolute() and ".." not in Path(name).parts


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]
