"""An adapter and its base in files, as the plain model that computes the same."""

import warnings
from typing import Any

import torch

from shardwise.checkpoint.contents import Checkpoint
from shardwise.checkpoint.matching import match_tensors, saved_specs
from shardwise.errors import CheckpointError
from shardwise.export.model import BeginStage, ExportedModel
from shardwise.export.origin import Origin
from shardwise.export.sources.from_config import build_candidates
from shardwise.export.sources.module import from_module
from shardwise.materialize import Source
from shardwise.materialize.model_tensors import model_tensors
from shardwise.models import ModelSource


def from_adapter_files(model: Any, weights: Source, source: ModelSource, stage: BeginStage) -> ExportedModel:
    """`model` and `weights` are what `loading` makes of the adapter `source`: plain, and merged as they are read."""
    tensors = {held.names[0]: held.tensor for held in model_tensors(model) if held.saved_names}
    advance = stage("Merging", sum(tensor.nbytes for tensor in tensors.values()))

    def fetch(name: str) -> torch.Tensor:
        if not weights.provides(name):
            return tensors[name]
        tensor = weights.read(name, tensors[name].shape, tensors[name].dtype)
        advance(tensor.nbytes)
        return tensor

    assert source.adapter is not None
    origin = Origin(source.adapter.base.origin, weights.unused)
    return from_module(model, fetch, transforms=weights.transforms, origin=origin, companions=source.companions)


def from_peft_checkpoint(checkpoint: Checkpoint, dtype: torch.dtype | None, stage: BeginStage) -> ExportedModel:
    """It holds the base that was trained on, even if the script had changed that or it has no files of its own."""
    model, run = _build(checkpoint), checkpoint.run
    saved = [each for each in model_tensors(model) if each.saved_names]
    match = match_tensors(checkpoint, saved_specs(saved))
    if match.differences():
        raise CheckpointError(
            f"{checkpoint.path} is not of the model that its configs describe. {match.differences()} Load it into an "
            "engine, and call engine.export with merge=True."
        )
    keys = {each.names[0]: match.keys[each.saved_names[0]] for each in saved}
    for each in saved:
        key = keys[each.names[0]]
        if each.is_parameter:
            each.tensor.data = each.tensor.to(checkpoint.tensors[key].dtype)
            continue
        for owner, _, leaf in (name.rpartition(".") for name in each.names):
            setattr(model.get_submodule(owner), leaf, checkpoint.read(key))
    advance = stage("Merging", sum(checkpoint.tensors[key].nbytes for key in keys.values() if key.kind == "weight"))

    def fetch(name: str) -> torch.Tensor:
        advance((tensor := checkpoint.read(keys[name])).nbytes)
        return tensor

    return from_module(model, fetch, dtype=dtype, merge=True, origin=Origin(run.origin, run.unused))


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
