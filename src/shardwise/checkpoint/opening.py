"""Chooses a checkpoint in a folder, and opens it with the reader of its format."""

import heapq
import os
from collections.abc import Iterator
from typing import NamedTuple

from shardwise.checkpoint.contents import Checkpoint, DamageError
from shardwise.checkpoint.deepspeed import is_deepspeed_checkpoint, open_deepspeed
from shardwise.checkpoint.deepspeed.folders import fingerprint, tags_in
from shardwise.checkpoint.folder import (
    LATEST,
    LATEST_UNIVERSAL,
    as_tag,
    has_our_files,
    is_tag_folder,
    is_there,
    list_tags,
    logger,
    read_latest,
)
from shardwise.checkpoint.native.manifest import MANIFEST, read_manifest
from shardwise.checkpoint.native.reader import NativeCheckpoint
from shardwise.errors import CheckpointError
from shardwise.storage.location import Location, as_location, is_file, is_folder, is_taken


class Candidate(NamedTuple):
    """A checkpoint to try."""

    tag: str | None  # None: the folder itself, or whatever DeepSpeed's own pointers name
    remark: str = ""  # why `latest` did not lead here


def open_checkpoint(folder: str | os.PathLike[str] | Location, tag: str | None = None) -> Checkpoint:
    """Ours or DeepSpeed's, from a run's folder or a tag's own. With no tag, the one that `latest` names.

    This never passes over a damaged checkpoint: only the engine's automatic resume does.
    """
    root = checkpoints_in(as_location(folder))
    candidate = next(candidates(root, tag), None)
    if candidate is None:
        raise CheckpointError(nothing_to_resume(root))
    if candidate.remark:
        logger.warning("%s Taking the newest checkpoint, %s.", candidate.remark, candidate.tag)
    return open_tag(root, candidate.tag)


def checkpoints_in(folder: Location) -> Location:
    """For the --out of `shardwise train` its checkpoints/, and for any other folder itself."""
    inner = folder / "checkpoints"
    if not is_folder(inner) or is_taken(folder / LATEST) or is_tag_folder(folder):
        return folder
    return folder if list_tags(folder) or tags_in(folder) or is_deepspeed_checkpoint(folder) else inner


def candidates(root: str | Location, tag: object) -> Iterator[Candidate]:
    """What to try, in order. Lazy, so that a sound `latest` costs no look at the other tags."""
    if tag is not None:
        yield Candidate(as_tag(tag))
        return
    root = as_location(root) if isinstance(root, str) else root
    if is_file(root):
        raise CheckpointError(f"{root} is a file. Give the folder that the checkpoint was saved into.")
    if is_tag_folder(root):
        yield Candidate(None)
        return
    latest, damage = None, None
    try:
        latest = read_latest(root)
    except DamageError as error:
        damage = error
    if latest is not None:
        yield Candidate(latest)
    ours = {
        name: -1 if manifest is None else manifest.run.get("global_steps", 0)
        for name, manifest in list_tags(root).items()
        if manifest is None or (manifest.latest and not _is_superseded(root / name))
    }
    unmarked = not is_taken(root / LATEST)
    if (
        not ours
        and latest is None
        and (is_file(root / LATEST_UNIVERSAL) or (unmarked and is_deepspeed_checkpoint(root)))
    ):
        yield Candidate(None)
        return
    theirs = [name for name in tags_in(root) if name != latest and name not in ours]
    if theirs and not ours and latest is None and unmarked:  # they may have been saved with save_latest=False
        raise CheckpointError(
            f"{root} holds checkpoints of DeepSpeed's, but no `latest` file that says which to resume from. Give one "
            f"of these tags: {', '.join(theirs)}. To start afresh, name another folder."
        )
    steps = ours | {name: _step_of_deepspeeds(root, name) for name in theirs}
    theirs.sort(key=steps.__getitem__, reverse=True)
    remark = "" if latest is not None else str(damage or f"{root} has no `latest` file.")
    # Only the step can order the two formats: DeepSpeed records no time.
    others = heapq.merge(ours, theirs, key=steps.__getitem__, reverse=True)
    yield from (Candidate(name, remark) for name in others if name != latest)
    if damage is not None and not steps:
        raise CheckpointError(str(damage))


def open_tag(root: str | Location, tag: str | None) -> Checkpoint:
    root = as_location(root) if isinstance(root, str) else root
    path = root if tag is None else root / tag
    if is_there(path / MANIFEST) and has_our_files(path) and not _is_superseded(path):
        return NativeCheckpoint(path)
    if is_deepspeed_checkpoint(root, tag):
        return open_deepspeed(root, tag)
    if is_there(path / MANIFEST):
        return NativeCheckpoint(path)
    if has_our_files(path):
        raise DamageError(f"{path} has no {MANIFEST}, so its save did not finish. {_choices(root)}")
    raise DamageError(f"There is no checkpoint at {path}. {_choices(root)}")


def nothing_to_resume(root: Location) -> str:
    if tags := list_tags(root):
        return f"{root} has only checkpoints saved with save_latest=False. Give one's tag: {', '.join(tags)}."
    return f"{root} holds no finished checkpoint." if is_folder(root) else f"The folder {root} does not exist."


def _is_superseded(path: Location) -> bool:
    """Whether DeepSpeed has saved into a tag of ours since we did."""
    present = fingerprint(path)
    return present is not None and present != read_manifest(path).supersedes


def _step_of_deepspeeds(root: Location, tag: str) -> int:
    try:
        with open_deepspeed(root, tag) as checkpoint:
            return checkpoint.run.global_steps
    except CheckpointError:
        return -1


def _choices(root: Location) -> str:
    kinds = {f"The newest tags in {root}": list(list_tags(root))[:8], f"DeepSpeed's tags in {root}": tags_in(root)}
    return (
        " ".join(f"{kind} are: {', '.join(tags)}." for kind, tags in kinds.items() if tags)
        or "Check the folder and the tag."
    )
