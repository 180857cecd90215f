"""The order of a save's file operations, which lets a kill at any point lose nothing.

Object storage has the same order. It has no rename, and needs none: an object appears whole or not at all.
"""

import os
import re
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from shardwise.checkpoint.deepspeed.folders import fingerprint
from shardwise.checkpoint.folder import (
    LATEST,
    deserves_latest,
    is_there,
    list_tags,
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
from shardwise.storage.location import Location, is_file
from shardwise.storage.remote import RemotePath, StoreError, briefly

_DRAFT = re.compile(rf"manifest\.({SAVE_ID})\.tmp")


class Publication:
    """One save's file operations, but for the rank files. One process makes them, in the order of these methods."""

    def __init__(self, root: Location, tag: str, save_id: str) -> None:
        self.root, self.tag, self.save_id = root, tag, save_id
        self.folder, self._note = root / tag, root / f".saving-{save_id}"
        self._committing = False
        self._made: list[Path] = []
        self._replaced: str | None = None  # in object storage, the version of the manifest that the tag had

    def begin(self) -> None:
        """Waits for no disk, so that it costs a background save nothing."""
        with writing(self.folder, CheckpointError):
            if isinstance(self.folder, RemotePath):
                self._replaced = (self.folder / MANIFEST).version()
            else:
                self._made = [folder for folder in (self.folder, *self.folder.parents) if not folder.exists()]
            self.root.mkdir(parents=True, exist_ok=True)
            self._note.write_text(self.tag, encoding="utf-8")
            self.folder.mkdir(exist_ok=True)

    def recover(self) -> None:
        """Finishes or removes what killed saves left, which frees its space for this one."""
        with writing(self.root, CheckpointError):
            for note, tag in notes_in(self.root):
                if note != self._note:
                    if tag is not None and isinstance(self.root, RemotePath):
                        self._fence(self.root / tag / MANIFEST)
                    self._conclude(note, tag)

    def publish(self, manifest: Manifest) -> None:
        """Every rank's file must be on disk. All that needs space comes before the rename that publishes."""
        listed = set(names_in(self.folder))
        for record in manifest.files:
            if record.name not in listed and not is_file(self.folder / record.name):  # NFS may list late
                raise CheckpointError(
                    f"{self.folder / record.name} was written, but rank 0 does not see it. Save into a folder that "
                    "all ranks share, and into which no other job saves."
                )
        earlier = max(self._time_of_latest(), manifest.resumed_from or 0)
        manifest.saved_at = max(time.time_ns() // 1000, earlier + 1)  # clocks differ between hosts
        with writing(self.folder / MANIFEST, CheckpointError):
            manifest.tag, manifest.supersedes = self.tag, fingerprint(self.folder)
            self._commit(manifest.to_bytes())
        with writing(self.root / LATEST, CheckpointError):
            _sweep(self.folder, {self.save_id})
            self._retire(self._note, self.tag if manifest.latest else None)

    def prune(self, saved: Manifest, runs: Collection[str], keep_last: int, spared: Collection[str] = ()) -> None:
        """`runs` are the ids that the saving run has gone by."""
        try:
            named = read_latest(self.root)
            for tag in surplus_tags(self.root, saved, runs, keep_last):
                if tag != named and tag not in spared:
                    self.remove(tag)
        except (OSError, CheckpointError) as error:
            logger.warning("%s is saved, but an older checkpoint could not be removed: %s", self.folder, error)

    def remove(self, tag: str) -> None:
        note = self.root / f".saving-{new_save_id()}"
        note.write_text(tag, encoding="utf-8")
        (self.root / tag / MANIFEST).unlink()
        sync(self.root / tag)
        self._conclude(note, tag)

    def abandon(self) -> None:
        """Removes a failed save. What this cannot remove, the next save will."""
        if self._committing and isinstance(self.folder, RemotePath):
            return  # the manifest may still be on its way
        with suppress(OSError, CheckpointError), briefly():
            # On a network's disk, a rename can take effect and yet report an error.
            if (
                self._committing
                and is_there(self.folder / MANIFEST)
                and read_manifest(self.folder).save_id == self.save_id
            ):
                return
            _remove_files(self.folder, lambda name: _save_of(name) == self.save_id)
            if self.folder in self._made:
                with suppress(OSError):
                    self.folder.rmdir()
            self._note.unlink()

    def _commit(self, manifest: bytes) -> None:
        if isinstance(self.folder, RemotePath):
            self._committing = True
            (self.folder / MANIFEST).swap(self._replaced, manifest)
            return
        draft = self.folder / f"manifest.{self.save_id}.tmp"
        draft.write_bytes(manifest)
        for path in dict.fromkeys((draft, self._note, self.folder, self.root, *(p.parent for p in self._made))):
            sync(path)
        self._committing = True
        os.replace(draft, self.folder / MANIFEST)
        sync(self.folder)

    def _fence(self, manifest: RemotePath) -> None:
        """Gives it a new version. A manifest that is still on its way, whose files are about to go, then bounces."""
        if (version := manifest.version()) is not None and manifest_or_none(manifest.parent) is not None:
            manifest.swap(version, manifest.read_bytes() + b"\n")
            if manifest.parent == self.folder and version == self._replaced:
                self._replaced = manifest.version()

    def _conclude(self, note: Location, tag: str | None) -> None:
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
        self._retire(note, tag if deserves_latest(folder, note) else None)

    def _retire(self, note: Location, latest: str | None) -> None:
        """`latest` is the note's tag, if that is now the one to resume from."""
        if latest is None:
            note.unlink()
        elif isinstance(note, RemotePath):
            pointer = note.parent / LATEST
            pointer.swap(pointer.version(), latest.encode())
            note.unlink()
        else:
            os.replace(note, note.with_name(LATEST))
        sync(self.root)

    def _time_of_latest(self) -> int:
        try:
            tag = read_latest(self.root)
            return 0 if tag is None else read_manifest(self.root / tag).saved_at
        except StoreError:
            raise
        except CheckpointError:
            return 0


def remove_checkpoints(root: Location) -> None:
    """All of ours, and what killed saves left. Other files stay. If this is killed, the newest are still there."""
    publication = Publication(root, "", new_save_id())
    publication.recover()
    with writing(root, CheckpointError):
        (root / LATEST).unlink(missing_ok=True)
        for tag in reversed(list_tags(root)):
            publication.remove(tag)


def is_unfinished(root: Location, tag: str) -> bool:
    """Whether the tag's folder holds nothing but the files of saves that were killed."""
    saves = {note.name.rpartition("-")[2] for note, named in notes_in(root) if named == tag}
    manifest = manifest_or_none(root / tag)
    names = [name for name in names_in(root / tag) if not (name == MANIFEST and manifest and manifest.save_id in saves)]
    return bool(saves) and all(_save_of(name) in saves for name in names)


def _save_of(name: str) -> str | None:
    """The save that wrote a file; None for a file that is not ours."""
    match = RANK_FILE.fullmatch(name) or _DRAFT.fullmatch(name)
    return None if match is None else match[1]


def _sweep(folder: Location, saves_to_keep: set[str]) -> None:
    _remove_files(folder, lambda name: _save_of(name) not in (None, *saves_to_keep))


def _remove_files(folder: Location, chosen: Callable[[str], bool]) -> None:
    if isinstance(folder, RemotePath):
        folder.abort_uploads(chosen)
    for name in filter(chosen, names_in(folder)):
        (folder / name).unlink(missing_ok=True)
