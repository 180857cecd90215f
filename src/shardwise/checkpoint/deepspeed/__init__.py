"""DeepSpeed's checkpoints, read and written without DeepSpeed."""

import os

from shardwise.checkpoint.contents import Checkpoint
from shardwise.checkpoint.deepspeed.experts import ExpertFiles
from shardwise.checkpoint.deepspeed.folders import (
    UNIVERSAL_FOLDER,
    find_tag_folder,
    is_deepspeed_checkpoint,
    refuse_unread_kinds,
    unread,
)
from shardwise.checkpoint.deepspeed.model_states import ModelStates
from shardwise.checkpoint.deepspeed.reader import DeepSpeedCheckpoint, interpreting
from shardwise.checkpoint.deepspeed.to_universal import write_universal
from shardwise.checkpoint.deepspeed.universal import read_universal
from shardwise.checkpoint.deepspeed.unsharded import read_unsharded
from shardwise.checkpoint.deepspeed.zero import read_zero
from shardwise.storage.location import Location, as_location, is_file, is_folder, is_taken, list_names
from shardwise.storage.remote import RemotePath, StoreError


def open_deepspeed(folder: str | os.PathLike[str] | Location, tag: str | None = None) -> Checkpoint:
    """Checks that every file is there, whole and of one save. It reads no weight, and runs nothing from a file."""
    checkpoint = DeepSpeedCheckpoint(find_tag_folder(folder, tag))
    universal = (checkpoint.path / UNIVERSAL_FOLDER).is_dir()
    if not universal:
        refuse_unread_kinds(checkpoint.path)
    model = ModelStates(checkpoint)
    with interpreting(model.file.path):
        if universal:
            read_universal(checkpoint, model)
        elif (checkpoint.run.tensor_size or 1) > 1:
            raise unread(checkpoint.path, "tensor parallelism", f"its mp_world_size is {checkpoint.run.tensor_size}")
        elif model.per_rank and model.entries.get("ds_autoep_layers"):
            raise unread(checkpoint.path, "expert parallelism at stage 3", "it lists ds_autoep_layers")
        else:
            experts = ExpertFiles(checkpoint, model)
            is_sharded = model.flat_shapes or model.per_rank or any(checkpoint.path.glob("*zero_pp_*_optim_states.pt"))
            (read_zero if is_sharded else read_unsharded)(checkpoint, model, experts)
            experts.restore_names()
    return checkpoint
