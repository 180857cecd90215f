"""Which files a model in memory came from. transformers keeps its name, but not the revision that it was loaded at."""

import os
from pathlib import Path
from typing import Any

import torch

from shardwise.errors import ModelError
from shardwise.materialize.conversion import is_transformers_model
from shardwise.models.companions import GENERATION_CONFIG, Companions
from shardwise.models.hub import cached_commits, may_be_hub_id
from shardwise.models.resolving import resolve
from shardwise.storage import WeightFiles

_COMPARED = 8  # tensors


def companions_of(model: Any) -> Companions:
    """Empty for a model that has outlived its files. Raises where it may be from revisions whose files differ."""
    name = str(model.name_or_path or "") if is_transformers_model(model) else ""
    is_unpinned = may_be_hub_id(name) and "@" not in name and not os.path.exists(name)
    commits = cached_commits(name) if is_unpinned else {}
    if len(commits) > 1:
        commits = {commit: folder for commit, folder in commits.items() if _has_values_of(model, folder)} or commits
    found = [_companions(f"{name}@{commit}") for commit in commits] or [_companions(name)]
    if any(_contents(each) != _contents(found[0]) for each in found[1:]):
        raise ModelError(
            f"{name} is cached at revisions with different tokenizers or templates ({', '.join(sorted(commits))}), "
            f"and transformers does not record which one it loaded. Set model.name_or_path to '{name}@main', or to "
            "the revision that you gave it."
        )
    return found[0]


def _companions(name: str) -> Companions:
    try:
        return resolve(name, weights=False).companions
    except ModelError:
        return Companions(name or "The model")


def _contents(companions: Companions) -> dict[str, bytes]:
    return {name: path.read_bytes() for name, path in companions.files().items() if name != GENERATION_CONFIG}


def _has_values_of(model: Any, folder: Path) -> bool:
    """By its norms and biases, which are small and which quantizing leaves alone."""
    try:
        with WeightFiles(folder) as files:
            small = [(key, param) for key, param in model.named_parameters() if param.ndim == 1 and key in files.specs]
            pairs = ((files.read(key), param) for key, param in small[-_COMPARED:] if not param.is_meta)
            return all(torch.equal(stored.to(param), param) for stored, param in pairs)
    except ModelError:  # its download never finished
        return False
