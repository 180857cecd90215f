"""A checkpoint that holds both an adapter and its base, as the plain model that computes the same."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch

from shardwise.checkpoint.contents import Checkpoint
from shardwise.checkpoint.matching import match_tensors
from shardwise.errors import CheckpointError
from shardwise.export.origin import Origin
from shardwise.export.sources.from_config import build_candidates
from shardwise.export.sources.module import export_folder
from shardwise.materialize.model_tensors import model_tensors
from shardwise.storage import TensorSpec
from shardwise.storage.destination import Destination


def merge_checkpoint(
    checkpoint: Checkpoint,
    destination: Destination,
    dtype: torch.dtype | None,
    stage: Callable[[str, int], Callable[[int], None]],
) -> None:
    """The base is the one that was trained on, even if the script had changed it or it has no files of its own."""
    model, run = _build(checkpoint), checkpoint.run
    slots = [slot for slot in model_tensors(model) if slot.saved_names]
    wanted = {tuple(slot.saved_names): TensorSpec(tuple(slot.tensor.shape), slot.tensor.dtype) for slot in slots}
    match = match_tensors(checkpoint, wanted)
    if match.differences():
        raise CheckpointError(
            f"{checkpoint.path} is not of the model that its configs describe. {match.differences()} Load it into an "
            "engine, and call engine.export with merge=True."
        )
    keys = {slot.names[0]: match.keys[slot.saved_names[0]] for slot in slots}
    for slot in slots:
        key = keys[slot.names[0]]
        if slot.is_parameter:
            slot.tensor.data = slot.tensor.to(checkpoint.tensors[key].dtype)
            continue
        for owner, _, leaf in (name.rpartition(".") for name in slot.names):
            setattr(model.get_submodule(owner), leaf, checkpoint.read(key))
    advance = stage("Merging", sum(checkpoint.tensors[key].nbytes for key in keys.values() if key.kind == "weight"))

    def fetch(name: str) -> torch.Tensor:
        advance((tensor := checkpoint.read(keys[name])).nbytes)
        return tensor

    export_folder(
        model, destination, fetch, writer=True, dtype=dtype, merge=True, origin=Origin(run.origin, run.unused)
    )


def _build(checkpoint: Checkpoint) -> Any:
    import peft

    assert checkpoint.run.base_config is not None
    base = next(build_candidates(checkpoint.run.base_config, f"the config in {checkpoint.path}"))
    ((name, saved),) = checkpoint.run.adapters.items()
    try:
        # Every value comes from the checkpoint, so no initialization needs the base's. Megatron's layers would import.
        options = saved.config | {"init_lora_weights": True, "task_type": None, "megatron_config": None}
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            return peft.get_peft_model(base, peft.PeftConfig.from_peft_type(**options), name)
    except Exception as error:  # PEFT raises many kinds
        raise CheckpointError(
            f"Cannot rebuild the adapter in {checkpoint.path}: {' '.join(str(error).split())[:300]} Export it without "
            "--merge."
        ) from error
