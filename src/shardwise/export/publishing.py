"""How a trained model reaches its folder: what it may replace there, and which files go along with it."""

import os
from collections.abc import Callable
from pathlib import Path

from shardwise.checkpoint.health import Health
from shardwise.errors import ConfigError, ModelError
from shardwise.export.model import ExportedModel
from shardwise.export.writers.huggingface import write_huggingface
from shardwise.export.writers.peft import write_adapters
from shardwise.models import COMPANION_FILES, Companions
from shardwise.models.adapters import ADAPTER_CONFIG, BASE_FORMAT
from shardwise.models.companions import GENERATION_CONFIG, displaced_by
from shardwise.storage import TensorSpec
from shardwise.storage.destination import Destination, FolderRecord
from shardwise.storage.durable import writing
from shardwise.storage.folder import find_weights

_TOKENIZER_AND_PROCESSOR = tuple(pattern for pattern in COMPANION_FILES if pattern != GENERATION_CONFIG)


def export_model(
    model: ExportedModel,
    destination: Destination,
    write: Callable[[ExportedModel, Path], list[TensorSpec]] | None = None,
    *,
    writer: bool = True,
) -> list[TensorSpec]:
    """Returns what was written: by default PEFT's folder or Hugging Face's. An earlier one stays until that is whole.

    Every rank that has a part in the tensors calls it, and gathers to the end even after the `writer` rank has failed.
    That rank alone raises.
    """
    with model.gathering:
        if not writer:
            return []
        _check_destination(destination, bool(model.adapters))
        kept = _kept(destination, model.companions)
        with destination.replacing({BASE_FORMAT, *_TOKENIZER_AND_PROCESSOR} - kept) as staging:
            model.write_configs(staging)
            destination.check(staging)  # before the slow part
            written = (write or (write_adapters if model.adapters else write_huggingface))(model, staging)
            if model.companions is not None:
                model.companions.copy_to(staging)
            for path in [path for pattern in kept for path in staging.glob(pattern)]:
                path.unlink(missing_ok=True)
        return written


def _check_destination(destination: Destination, adapter: bool) -> None:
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


def _kept(destination: Destination, companions: Companions | None) -> set[str]:
    """The patterns of the files that stay. A tokenizer that the user has put beside no other model is this one's."""
    if destination.other_model() is not None:
        return set()
    is_again = destination.owner is not None and (destination.record() or FolderRecord()).owner == destination.owner
    if is_again and not (companions and companions.files()):  # the source has gone since, so these are the last copies
        return set(_TOKENIZER_AND_PROCESSOR)
    return displaced_by(destination.foreign(_TOKENIZER_AND_PROCESSOR))
