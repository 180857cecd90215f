"""How any export reaches its folder: what it may replace there, and which files go along with it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shardwise.checkpoint.health import Health
from shardwise.checkpoint.staging import ADAPTER_CONFIG
from shardwise.errors import ConfigError, ModelError
from shardwise.models import COMPANION_FILES, Companions
from shardwise.models.adapters import BASE_FORMAT
from shardwise.storage.destination import Destination
from shardwise.storage.folder import find_weights
from shardwise.storage.safetensors import writing

Folder = str | os.PathLike[str] | Destination
_TOKENIZER_AND_PROCESSOR = tuple(pattern for pattern in COMPANION_FILES if pattern != "generation_config.json")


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
    users = destination.other_model() is None and destination.foreign(_TOKENIZER_AND_PROCESSOR)
    with destination.replacing((BASE_FORMAT, *(() if users else _TOKENIZER_AND_PROCESSOR))) as staging:
        yield staging
        if companions is not None and not users:
            companions.copy_to(staging)
