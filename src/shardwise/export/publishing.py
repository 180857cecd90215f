"""How any export reaches its folder: what it may replace there, and which files go along with it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shardwise.checkpoint.health import Health
from shardwise.errors import ConfigError, ModelError
from shardwise.models import COMPANION_FILES, Companions
from shardwise.models.adapters import ADAPTER_CONFIG, BASE_FORMAT
from shardwise.models.companions import GENERATION_CONFIG, displaced_by
from shardwise.storage.destination import Destination, FolderRecord
from shardwise.storage.durable import writing
from shardwise.storage.folder import find_weights

Folder = str | os.PathLike[str] | Destination
_TOKENIZER_AND_PROCESSOR = tuple(pattern for pattern in COMPANION_FILES if pattern != GENERATION_CONFIG)


def as_destination(folder: Folder) -> Destination:
    """A plain folder is nobody's, so no model in it is replaced."""
    return folder if isinstance(folder, Destination) else Destination(Path(folder))


def check_destination(destination: Destination, adapter: bool) -> None:
    if destination.overwrite:
        return
    folder, remedy = destination.folder, destination.remedy
    with writing(folder):
        weights = find_weights(folder) if adapter and folder.is_dir() else None
    if weights is not None:
        raise ConfigError(f"{weights} exists, and transformers would load an adapter beside it on top of it. {remedy}")
    if not adapter and os.path.exists(folder / ADAPTER_CONFIG):
        raise ConfigError(
            f"{folder / ADAPTER_CONFIG} exists, and transformers would load that adapter on top of a model beside it. "
            f"{remedy}"
        )
    destination.check()
    if (earlier := destination.own_record()) is not None and "health" in earlier.facts.keys() & destination.facts:
        sign = Health.read(destination.facts["health"]).divergence_from(Health.read(earlier.facts["health"]))
        if sign is not None:
            raise ModelError(
                f"This run has diverged: {sign}. The model in {folder} is from before that, and stays. {remedy}"
            )


@contextmanager
def publishing(destination: Destination, companions: Companions | None, adapter: bool = False) -> Iterator[Path]:
    """Gives the folder to write into. A tokenizer that the user has put beside no other model is the model's own."""
    check_destination(destination, adapter)
    kept = _kept(destination, companions)
    with destination.replacing({BASE_FORMAT, *_TOKENIZER_AND_PROCESSOR} - kept) as staging:
        yield staging
        if companions is not None:
            companions.copy_to(staging)
        for path in [path for pattern in kept for path in staging.glob(pattern)]:
            path.unlink(missing_ok=True)


def _kept(destination: Destination, companions: Companions | None) -> set[str]:
    """The patterns of the files that stay as they are in the folder."""
    if destination.other_model() is not None:
        return set()
    is_again = destination.owner is not None and (destination.record() or FolderRecord()).owner == destination.owner
    if is_again and not (companions and companions.files()):  # the source has gone since, so these are the last copies
        return set(_TOKENIZER_AND_PROCESSOR)
    return displaced_by(destination.foreign(_TOKENIZER_AND_PROCESSOR))
