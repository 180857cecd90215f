"""A run's folder: its tags, and which of them is the latest.

A save starts by writing its tag into a *note*, `.saving-<id>`, and ends by renaming that note to `latest` or removing
it. So a note marks every tag that may hold leftovers, and one whose save has its manifest is `latest` in all but name.
"""

import json
import logging
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from shardwise.checkpoint.contents import DamageError
from shardwise.checkpoint.native.manifest import MANIFEST, RANK_FILE, SAVE_ID, Manifest, read_manifest
from shardwise.checkpoint.native.rankfile import unreadable
from shardwise.errors import CheckpointError, ConfigError
from shardwise.storage.location import Location, as_location, is_file, is_taken, list_names, refuse_url
from shardwise.storage.remote import RemotePath, StoreError

LATEST, LATEST_UNIVERSAL = "latest", "latest_universal"  # the second is DeepSpeed's
_LONGEST_POINTER = 16_384
_NOTE = re.compile(rf"\.saving-({SAVE_ID})")
_RESERVED = (LATEST, LATEST_UNIVERSAL, MANIFEST)
logger = logging.getLogger("shardwise")


def new_save_id() -> str:
    return secrets.token_hex(8)  # not from `random`, whose stream is the user's


def as_folder(folder: object) -> Path:
    return refuse_url(as_location(folder))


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


def read_latest(root: Location) -> str | None:
    """The tag to resume from, or None if nothing says."""
    for note, tag in notes_in(root):
        if tag is not None and deserves_latest(root / tag, note):
            return tag
    return _read_tag(root / LATEST) if is_there(root / LATEST) else None


def list_tags(root: Location) -> dict[str, Manifest | None]:
    """Our published checkpoints, newest first. Then those that a run went back on, and then, with None, those whose
    manifest cannot be read.
    """
    found = {
        name: manifest_or_none(root / name)
        for name in names_in(root)
        if _is_plain(name) and not (root / name).is_symlink() and is_file(root / name / MANIFEST)
    }
    ours = [(tag, manifest) for tag, manifest in found.items() if manifest or has_our_files(root / tag)]
    ours.sort(key=lambda item: item[1].saved_at if item[1] else -1, reverse=True)
    abandoned, gaps = set(), list[range]()
    for tag, manifest in ours:
        if manifest is None or (manifest.latest and any(manifest.saved_at in gap for gap in gaps)):
            abandoned.add(tag)
        elif manifest.resumed_from is not None:
            gaps.append(range(manifest.resumed_from + 1, manifest.saved_at))
    return dict(sorted(ours, key=lambda item: item[0] in abandoned))


def is_there(path: Location) -> bool:
    """Unlike `os.path.lexists`, it does not take a refusal for a no."""
    try:
        path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError as error:
        raise unreadable(path, error) from error
    return True


def has_our_files(folder: Location) -> bool:
    return any(map(RANK_FILE.fullmatch, names_in(folder)))


def is_tag_folder(folder: Location) -> bool:
    return not is_taken(folder / LATEST) and (has_our_files(folder) or manifest_or_none(folder) is not None)


def deserves_latest(folder: Location, note: Location) -> bool:
    manifest = manifest_or_none(folder)
    if manifest is None or not manifest.latest or not note.name.endswith(manifest.save_id):
        return False
    if isinstance(note, RemotePath):  # a request that was held up can bring a note back long after its save
        with suppress(DamageError):
            return manifest.saved_at >= read_manifest(note.parent / _read_tag(note.parent / LATEST)).saved_at
    return True


def notes_in(root: Location) -> Iterator[tuple[Location, str | None]]:
    for name in filter(_NOTE.fullmatch, names_in(root)):
        try:
            tag = _read_tag(root / name)
        except DamageError:
            tag = None
        yield root / name, tag


def read_pointer(path: Location) -> str:
    """People write `latest` by hand, with an editor's or a shell's byte-order mark and line end."""
    if isinstance(path, RemotePath):
        content = path.read_bytes()[:_LONGEST_POINTER]
    else:
        with path.open("rb") as file:
            content = file.read(_LONGEST_POINTER)
    return content.decode(json.detect_encoding(content), errors="replace").strip()


def _read_tag(path: Location) -> str:
    try:
        tag = read_pointer(path).removesuffix("/")
    except OSError as error:
        raise unreadable(path, error) from error
    if not _is_plain(tag):
        raise DamageError.of(path, f"it holds {tag[:60]!r}, not the name of a folder beside it")
    return tag


def manifest_or_none(folder: Location) -> Manifest | None:
    try:
        return read_manifest(folder)
    except StoreError:
        raise
    except CheckpointError:
        return None


def names_in(folder: Location) -> list[str]:
    try:
        return sorted(list_names(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise unreadable(folder, error) from error
