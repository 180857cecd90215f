"""A model in an adapter's own folder is either its base, or the two merged. Only the base that it names can tell."""

from __future__ import annotations

import os
from pathlib import Path

import torch

from shardwise.errors import ModelError
from shardwise.models.hub import cached_commits
from shardwise.models.source import AdapterFiles
from shardwise.storage import WeightFiles
from shardwise.storage.folder import find_weights

_ALIGNED = 0.3  # a cosine: rounding to 16 bits blurs a merged update, and any other change is all but orthogonal to it


def is_merged_into(weights: Path, adapter: AdapterFiles) -> bool | None:
    """None if the named base is not on this machine, or calls its layers otherwise. Downloads nothing."""
    if not isinstance(base := adapter.options.get("base_model_name_or_path"), str) or not base:
        return False
    local = Path(os.path.expanduser(base))
    folders = [local] if os.path.isdir(local) else cached_commits(base).values()
    verdicts = [_differs_by(weights, found, adapter.path) for found in map(find_weights, folders) if found]
    return any(verdicts) or (False if False in verdicts else None)


def _differs_by(weights: Path, base: Path, adapter: Path) -> bool | None:
    try:
        with WeightFiles(weights) as ours, WeightFiles(base) as theirs, WeightFiles(adapter) as factors:
            for key in (key for key in factors.specs if key.endswith(".lora_A.weight")):
                name = key.removeprefix("base_model.model.").replace(".lora_A", "")
                if name in ours.specs and name in theirs.specs:
                    update = factors.read(key.replace(".lora_A.", ".lora_B.")).float() @ factors.read(key).float()
                    change = (ours.read(name).float() - theirs.read(name).float()).flatten()
                    # A Conv1D stores the transpose.
                    return any(torch.cosine_similarity(change, u.flatten(), 0) > _ALIGNED for u in (update, update.T))
    except (ModelError, KeyError, RuntimeError):  # what does not fit is told when the model is loaded
        pass
    return None
