"""The order of a save's file operations, which lets a kill at any point lose nothing."""

import os
import re
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from shardwise.checkpoint.deepspeed.folders import fingerprint
from shardwise.checkpoint.folder import (
    LATEST,
    deserves_latest,
    is_there,
    logger,
    manifest_or_none,
    names_in,
    new_save_id,
    notes_in,
    read_latest,
)
from shardwise.checkpoint.native.manifest import MANIFEST, RANK_FILE, SAVE_ID, Manifest, read_manifest
from shardwise.checkpoint.ownership import surplus_tags
from shardwise.errors import CheckpointError
from shardwise.storage.durable import sync, writing

_DRAFT = re.compile(rf"manifest\.({SAVE_ID})\.tmp")


class Publication:
    """One save's file operations, but for the rank files. One process makes them, in the order of these methods."""

    def __init__(self, root: Path, tag: str, save_id: str) -> None:
        self.root, self.tag, self.save_id = root, tag, save_id
        self.folder, self._note = root / tag, root / f".saving-{save_id}"
        self._renaming = False
        self._made: list[Path] = []

    def begin(self) -> None:
        """Waits for no disk, so that it costs a background save nothing."""
        with writing(self.folder, CheckpointError):
            self._made = [folder for folder in (self.folder, *self.folder.parents) if not folder.exists()]
            self.root.mkdir(parents=True, exist_ok=True)
            self._note.write_text(self.tag, encoding="utf-8")
            self.folder.mkdir(exist_ok=True)

    def recover(self) -> None:
        """Finishes or removes what killed saves left, which frees its space for this one."""
        with writing(self.root, CheckpointError):
            for note, tag in notes_in(self.root):
                if note != self._note:
                    self._conclude(note, tag)

    def publish(self, manifest: Manifest) -> None:
        """Every rank's file must be on disk. All that needs space comes before the rename that publishes."""
        for record in manifest.files:
            if not os.path.isfile(self.folder / record.name):
                raise CheckpointError(
                    f"{self.folder / record.name} was written, but rank 0 does not see it. Save into a folder that "
                    "all ranks share, and into which no other job saves."
                )
        earlier = max(self._time_of_latest(), manifest.resumed_from or 0)
        manifest.saved_at = max(time.time_ns() // 1000, earlier + 1)  # clocks differ between hosts
        draft = self.folder / f"manifest.{self.save_id}.tmp"
        with writing(self.folder / MANIFEST, CheckpointError):
            manifest.tag, manifest.supersedes = self.tag, fingerprint(self.folder)
            draft.write_bytes(manifest.to_bytes())
            for path in dict.fromkeys((draft, self._note, self.folder, self.root, *(p.parent for p in self._made))):
                sync(path)
            self._renaming = True
            os.replace(draft, self.folder / MANIFEST)
            sync(self.folder)
        with writing(self.root / LATEST, CheckpointError):
            _sweep(self.folder, {self.save_id})
            self._retire(self._note, manifest.latest)

    def prune(self, saved: Manifest, runs: Collection[str], keep_last: int) -> None:
        """`runs` are the ids that the saving run has gone by."""
        try:
            named = read_latest(self.root)
            for tag in surplus_tags(self.root, saved, runs, keep_last):
                if tag != named:
                    note = self.root / f".saving-{new_save_id()}"
                    note.write_text(tag, encoding="utf-8")
                    (self.root / tag / MANIFEST).unlink()
                    sync(self.root / tag)
                    self._conclude(note, tag)
        except (OSError, CheckpointError) as error:
            logger.warning("%s is saved, but an older checkpoint could not be removed: %s", self.folder, error)

    def abandon(self) -> None:
        """Removes a failed save. What this cannot remove, the next save will."""
        with suppress(OSError, CheckpointError):
            # On a network's disk, a rename can take effect and yet report an error.
            if (
                self._renaming
                and is_there(self.folder / MANIFEST)
                and read_manifest(self.folder).save_id == self.save_id
            ):
                return
            for name in names_in(self.folder):
                if _save_of(name) == self.save_id:
                    (self.folder / name).unlink(missing_ok=True)
            if self.folder in self._made:
                with suppress(OSError):
                    self.folder.rmdir()
            self._note.unlink()

    def _conclude(self, note: Path, tag: str | None) -> None:
        if tag is None:
            note.unlink()
            return
        folder = self.root / tag
        manifest = manifest_or_none(folder)
        if manifest is not None or not is_there(folder / MANIFEST):  # else we cannot tell what it needs
            _sweep(folder, {self.save_id, manifest.save_id if manifest else ""})
        if tag != self.tag:
            with suppress(OSError):  # it stays if anything is in it
                folder.rmdir()
        self._retire(note, deserves_latest(folder, note))

    def _retire(self, note: Path, as_latest: bool) -> None:
        if as_latest:
            os.replace(note, self.root / LATEST)
        else:
            note.unlink()
        sync(self.root)

    def _time_of_latest(self) -> int:
        with suppress(CheckpointError):
            if (tag := read_latest(self.root)) is not None:
                return read_manifest(self.root / tag).saved_at
        return 0


def is_unfinished(root: Path, tag: str) -> bool:
    """Whether the tag's folder holds nothing but the files of saves that were killed."""
    saves = {note.name.rpartition("-")[2] for note, named in notes_in(root) if named == tag}
    manifest = manifest_or_none(root / tag)
    names = [name for name in names_in(root / tag) if not (name == MANIFEST and manifest and manifest.save_id in saves)]
    return bool(saves) and all(_save_of(name) in saves for name in names)


def _save_of(name: str) -> str | None:
    """The save that wrote a file; None for a file that is not ours."""
    match = RANK_FILE.fullmatch(name) or _DRAFT.fullmatch(name)
    return None if match is None else match[1]


def _sweep(folder: Path, saves_to_keep: set[str]) -> None:
    for name in names_in(folder):
        if _save_of(name) not in (None, *saves_to_keep):
            (folder / name).unlink(missing_ok=True)
