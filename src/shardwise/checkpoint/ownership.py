"""Which run a checkpoint is of, and so which saves may replace or prune it."""

import os
import re
from collections.abc import Collection

from xxhash import xxh3_64_hexdigest

from shardwise.checkpoint.contents import Checkpoint, DamageError, Key
from shardwise.checkpoint.folder import has_our_files, is_there, list_tags, logger
from shardwise.checkpoint.health import Health
from shardwise.checkpoint.native.manifest import MANIFEST, Manifest, read_manifest
from shardwise.errors import CheckpointError
from shardwise.layout import Shape
from shardwise.storage.location import Location


def run_of(checkpoint: Checkpoint) -> str:
    shapes = {key: stored.shape for key, stored in checkpoint.tensors.items()}
    return checkpoint.run.run_id or _presumed_run(checkpoint.path, shapes)


def run_in(folder: Location, manifest: Manifest) -> str:
    shapes = {key: entry.stored.shape for key, entry in manifest.tensors.items()}
    return str(manifest.run.get("run_id") or _presumed_run(folder, shapes))


def check_replaceable(folder: Location, runs: Collection[str], health: Health) -> None:
    """`runs` are the ids that the saving run has gone by."""
    if not is_there(folder / MANIFEST):
        return
    remedy = "Save under another tag or into another folder, or pass overwrite=True to replace it."
    try:
        manifest = read_manifest(folder)
    except DamageError:
        if has_our_files(folder):  # a resume has passed over it, and nobody can load it
            return
        raise CheckpointError(f"{folder / MANIFEST} exists, and is not a checkpoint's. {remedy}") from None
    if run_in(folder, manifest) not in runs:
        raise CheckpointError(f"{folder} is a checkpoint of another run, which this one has not resumed. {remedy}")
    if (sign := health.divergence_from(_health_of(manifest))) is not None:
        raise CheckpointError(f"This run has diverged: {sign}. {folder} is from before that, and stays. {remedy}")


def surplus_tags(root: Location, saved: Manifest, runs: Collection[str], keep_last: int) -> list[str]:
    """What `keep_last` removes after a save: the run's own tags that differ from the new one only in their numbers.

    A folder that is not named after its own tag was copied or renamed by somebody who means to keep it.
    """
    series = {
        tag: manifest
        for tag, manifest in list_tags(root).items()
        if manifest and (manifest.tag, manifest.latest) == (tag, saved.latest)
        if _pattern(tag) == _pattern(saved.tag or "") and run_in(root / tag, manifest) in runs
    }
    doubtful, sound = set(), None
    for tag, manifest in sorted(series.items(), key=lambda item: item[1].saved_at):
        if _health_of(manifest).is_doubtful(None if sound is None else _health_of(series[sound])):
            doubtful.add(tag)
        else:
            sound = tag
    others = [tag for tag in series if tag != saved.tag]
    if saved.tag in doubtful and sound is not None:
        logger.warning("The run may have diverged by %s, so keep_last spares %s.", saved.tag, root / sound)
        others = [tag for tag in others if tag in doubtful]
    elif saved.tag in doubtful:  # so are all the others, but for some that may be no more than one bad batch
        others = [tag for tag in others if _health_of(saved).divergence_from(_health_of(series[tag])) is None]
    return others[keep_last - 1 :]


def _health_of(manifest: Manifest) -> Health:
    return Health.read(manifest.run.get("health"))


def _pattern(tag: str) -> list[str]:
    return re.split(r"[0-9]+(?:\.[0-9]+)?", tag)


def _presumed_run(folder: Location, shapes: dict[Key, Shape]) -> str:
    """Of checkpoints that name no run, those in one folder with the same weights' shapes count as one run's."""
    weights = sorted((key.name, tuple(shape)) for key, shape in shapes.items() if key.kind == "weight")
    return xxh3_64_hexdigest(os.fsencode(str(folder.resolve().parent)) + repr(weights).encode())
