"""`deepspeed.utils.zero_to_fp32`: a checkpoint's weights in one process, whether we or DeepSpeed wrote it."""

import os
from pathlib import Path

import torch
from torch import nn

from shardwise.checkpoint.opening import open_checkpoint
from shardwise.errors import CheckpointError
from shardwise.materialize.report import listing
from shardwise.storage.publishing import publish, staged

__all__ = [
    "convert_zero_checkpoint_to_fp32_state_dict",
    "get_fp32_state_dict_from_zero_checkpoint",
    "load_state_dict_from_zero_checkpoint",
]
PathLike = str | os.PathLike[str]


def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: PathLike, tag: str | None = None, exclude_frozen_parameters: bool = False, lazy_mode: bool = False
) -> dict[str, torch.Tensor]:
    """The weights and buffers on the CPU. Tied names share one tensor. `lazy_mode` changes nothing."""
    with open_checkpoint(checkpoint_dir, tag) as checkpoint:
        left_out = set(checkpoint.run.frozen if exclude_frozen_parameters else ())
        keys = [key for key in checkpoint.tensors if key.kind != "state" and key.name not in left_out]
        state = {key.name: _widened(checkpoint.read(key)) for key in keys}
        return state | {alias: state[name] for alias, name in checkpoint.run.ties.items() if name in state}


def load_state_dict_from_zero_checkpoint(
    model: nn.Module, checkpoint_dir: PathLike, tag: str | None = None
) -> nn.Module:
    """Moves `model` to the CPU and loads into it. The checkpoint may lack some of its tensors, such as frozen ones."""
    state, own = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag), model.state_dict()
    if foreign := [name for name in state if name not in own or own[name].shape != state[name].shape]:
        raise CheckpointError(
            f"The model has no place of the right shape for {listing(foreign)} of {checkpoint_dir}. Build the model "
            "as it was when it was saved."
        )
    model.cpu().load_state_dict(state, strict=False)
    return model


def convert_zero_checkpoint_to_fp32_state_dict(
    checkpoint_dir: PathLike,
    output_dir: PathLike,
    max_shard_size: int | str | None = "5GB",
    safe_serialization: bool = False,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
) -> None:
    """Writes `pytorch_model.bin` or `model.safetensors`, in several files with an index if it is larger than that."""
    from huggingface_hub import save_torch_state_dict

    state = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag, exclude_frozen_parameters)
    if safe_serialization:  # which cannot hold two names for one tensor
        first = {id(tensor): name for name, tensor in reversed(state.items())}
        state = {name: tensor if first[id(tensor)] == name else tensor.clone() for name, tensor in state.items()}
    folder, name = Path(output_dir), "model{}.safetensors" if safe_serialization else "pytorch_model{}.bin"
    with staged(folder) as staging:
        limit = max_shard_size or 2**62
        save_torch_state_dict(state, staging, max_shard_size=limit, safe_serialization=safe_serialization)
        earlier = (name.format(""), name.format("-?????-of-?????"), name.format("") + ".index.json")
        publish(staging, folder, [path.name for pattern in earlier for path in folder.glob(pattern)])


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor
