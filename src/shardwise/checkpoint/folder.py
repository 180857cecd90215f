"""A run's folder: its tags, `latest`, and the order of file operations that lets a kill at any point lose nothing.

A save starts by writing its tag into a *note*, `.saving-<id>`, and ends by renaming that note to `latest` or removing
it. So a note marks every tag that may hold leftovers, and one whose save has its manifest is `latest` in all but name.
"""

from __future__ import annotations

import codecs
import logging
import os
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shardwise.checkpoint.contents import DamageError
from shardwise.checkpoint.manifest import MANIFEST, RANK_FILE, SAVE_ID, Manifest, read_manifest
from shardwise.checkpoint.rankfile import unreadable
from shardwise.errors import CheckpointError, ConfigError
from shardwise.storage.durable import sync

LATEST = "latest"
_NOTE = re.compile(rf"\.saving-({SAVE_ID})")
_DRAFT = re.compile(rf"manifest\.({SAVE_ID})\.tmp")
_RESERVED = (LATEST, "latest_universal", MANIFEST)
logger = logging.getLogger("shardwise")


def new_save_id() -> str:
    return secrets.token_hex(8)  # not from `random`, whose stream is the user's


def as_folder(folder: object) -> Path:
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise ConfigError(f"A checkpoint's folder is given as a path, not as {folder!r}.")
    return Path(os.path.expanduser(folder))


def as_tag(tag: object) -> str:
    """A step number is a tag too, as in DeepSpeed."""
    name = str(tag)
    if not isinstance(tag, str | os.PathLike) and not name.isdecimal():
        raise ConfigError(f"A tag is a string or a step number, not {tag!r}.")
    if not _is_plain(name):
        raise ConfigError(
            f"{name!r} cannot be a tag. Give a plain name with no slash, that does not start with a dot and is none "
            f"of {', '.join(_RESERVED)}. For the newest checkpoint, give no tag."
        )
    return name


def _is_plain(name: str) -> bool:
    odd = name != name.strip() or name.startswith(".") or "/" in name or "\\" in name or name.lower() in _RESERVED
    return name.isprintable() and 0 < len(name.encode()) < 256 and not odd


def read_latest(root: Path) -> str | None:
    """The tag to resume from, or None if nothing says."""
    for note, tag in _notes(root):
        if tag is not None and _deserves_latest(root / tag, note):
            return tag
    return _read_tag(root / LATEST) if os.path.lexists(root / LATEST) else None


def list_tags(root: Path) -> dict[str, Manifest | None]:
    """Our published checkpoints, newest first. Those whose manifest cannot be read come last, with None."""
    found = {
        name: _manifest_or_none(root / name)
        for name in _names_in(root)
        if _is_plain(name) and not (root / name).is_symlink() and os.path.isfile(root / name / MANIFEST)
    }
    ours = [(tag, manifest) for tag, manifest in found.items() if manifest or has_our_files(root / tag)]
    return dict(sorted(ours, key=lambda item: item[1].saved_at if item[1] else -1, reverse=True))


def has_our_files(folder: Path) -> bool:
    return any(map(RANK_FILE.fullmatch, _names_in(folder)))


def is_tag_folder(folder: Path) -> bool:
    return not os.path.lexists(folder / LATEST) and (has_our_files(folder) or _manifest_or_none(folder) is not None)


class Publication:
    """One save's file operations, but for the rank files. One process makes them, in the order of these methods."""

    def __init__(self, root: Path, tag: str, save_id: str) -> None:
        self.root, self.tag, self.save_id = root, tag, save_id
        self.folder, self._note = root / tag, root / f".saving-{save_id}"
        self._published = False
        self._made: list[Path] = []

    def begin(self) -> None:
        """Waits for no disk, so that it costs a background save nothing."""
        with _writing(self.folder):
            self._made = [folder for folder in (self.folder, *self.folder.parents) if not folder.exists()]
            self.root.mkdir(parents=True, exist_ok=True)
            self._note.write_text(self.tag, encoding="utf-8")
            self.folder.mkdir(exist_ok=True)

    def recover(self) -> None:
        """Finishes or removes what killed saves left, which frees its space for this one."""
        with _writing(self.root):
            for note, tag in _notes(self.root):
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
        manifest.saved_at = max(time.time_ns() // 1000, self._time_of_latest() + 1)  # clocks differ between hosts
        draft = self.folder / f"manifest.{self.save_id}.tmp"
        with _writing(self.folder / MANIFEST):
            draft.write_bytes(manifest.to_bytes())
            for path in dict.fromkeys((draft, self._note, self.folder, self.root, *(p.parent for p in self._made))):
                sync(path)
            os.replace(draft, self.folder / MANIFEST)
            self._published = True
            sync(self.folder)
        with _writing(self.root / LATEST):
            _sweep(self.folder, {self.save_id})
            self._retire(self._note, manifest.latest)

    def prune(self, keep_last: int, latest: bool) -> None:
        """Counts the saves that move `latest` apart from those that do not, so that a "best" outlives the others."""
        try:
            alike = [tag for tag, manifest in list_tags(self.root).items() if manifest and manifest.latest == latest]
            named = read_latest(self.root)
            for tag in [tag for tag in alike if tag != self.tag][keep_last - 1 :]:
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
        if self._published:
            return
        with suppress(OSError, CheckpointError):
            for name in _names_in(self.folder):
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
        manifest = _manifest_or_none(folder)
        if manifest is not None or not os.path.lexists(folder / MANIFEST):  # else we cannot tell what it needs
            _sweep(folder, {self.save_id, manifest.save_id if manifest else ""})
        if tag != self.tag:
            with suppress(OSError):  # it stays if anything is in it
                folder.rmdir()
        self._retire(note, _deserves_latest(folder, note))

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


def _deserves_latest(folder: Path, note: Path) -> bool:
    manifest = _manifest_or_none(folder)
    return manifest is not None and manifest.latest and note.name.endswith(manifest.save_id)


def _notes(root: Path) -> Iterator[tuple[Path, str | None]]:
    for name in filter(_NOTE.fullmatch, _names_in(root)):
        try:
            tag = _read_tag(root / name)
        except DamageError:
            tag = None
        yield root / name, tag


def _read_tag(path: Path) -> str:
    """People write `latest` by hand, with an editor's or a shell's byte-order mark and line end."""
    try:
        with path.open("rb") as file:
            content = file.read(4096)
    except OSError as error:
        raise unreadable(path, error) from error
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    tag = content.decode(encoding, errors="replace").strip().removesuffix("/")
    if not _is_plain(tag):
        raise DamageError.of(path, f"it holds {tag[:60]!r}, not the name of a folder beside it")
    return tag


def _manifest_or_none(folder: Path) -> Manifest | None:
    try:
        return read_manifest(folder)
    except CheckpointError:
        return None


def _names_in(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise unreadable(folder, error) from error


def _save_of(name: str) -> str | None:
    """The save that wrote a file; None for a file that is not ours."""
    match = RANK_FILE.fullmatch(name) or _DRAFT.fullmatch(name)
    return None if match is None else match[1]


def _sweep(folder: Path, saves_to_keep: set[str]) -> None:
    for name in _names_in(folder):
        if _save_of(name) not in (None, *saves_to_keep):
            (folder / name).unlink(missing_ok=True)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise CheckpointError(f"Cannot write {path}: {cause}. Free some space or choose another folder.") from error
