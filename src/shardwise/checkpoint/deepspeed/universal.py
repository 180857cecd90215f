"""DeepSpeed's universal format: a folder for each weight, with a file for each of its states."""

import math
from pathlib import Path
from typing import Any

from shardwise.checkpoint.contents import Key
from shardwise.checkpoint.deepspeed.flat import Unsplit
from shardwise.checkpoint.deepspeed.folders import UNIVERSAL_FOLDER, UNIVERSAL_OPTIMIZER_FILE, names_in
from shardwise.checkpoint.deepspeed.model_states import ModelStates
from shardwise.checkpoint.deepspeed.optimizer import group_of, loss_scale_of, scalar, scalars_of_flat_state, stage_of
from shardwise.checkpoint.deepspeed.reader import DeepSpeedCheckpoint, interpreting
from shardwise.errors import CheckpointError
from shardwise.layout import Shape

WEIGHT_STATE = "fp32"
_CONVERT_AGAIN = "Convert it again, or load the ZeRO folder that it came from."


def read_universal(checkpoint: DeepSpeedCheckpoint, model: ModelStates) -> None:
    checkpoint.format, root = "DeepSpeed universal", checkpoint.path / UNIVERSAL_FOLDER
    # With tensor or pipeline parallelism, the model files tell only of one rank's slices.
    sliced = any(checkpoint.path.glob("*mp_rank_01_model_states.pt")) or (checkpoint.run.tensor_size or 1) > 1
    # Paths come from the listing, and never from the names in a file. An alias's own folder may be rounded,
    # and a buffer's is cast to fp32.
    better_elsewhere = model.ties.keys() | (model.buffer_names & model.module.keys())
    names = [name for name in names_in(root) if (root / name).is_dir() and name not in better_elsewhere]
    if missing := model.trained.keys() - set(names):
        raise CheckpointError(f"{root} lacks the folder of {', '.join(sorted(missing)[:4])}. {_CONVERT_AGAIN}")
    states = {name: _read_folder(checkpoint, root / name, model, sliced) for name in names}
    if not (root / UNIVERSAL_OPTIMIZER_FILE).is_file():
        raise CheckpointError(f"{root} lacks {UNIVERSAL_OPTIMIZER_FILE}, which is written last. {_CONVERT_AGAIN}")
    with interpreting(root / UNIVERSAL_OPTIMIZER_FILE):
        _read_optimizer(checkpoint, model, root / UNIVERSAL_OPTIMIZER_FILE)
    for group in checkpoint.run.groups:
        wanted = set().union(*(states[name] for name in group.members))
        for name in group.members:
            if lacking := wanted - states[name]:
                raise CheckpointError(f"{root / name} lacks {min(lacking)}.pt. {_CONVERT_AGAIN}")
    if model.trained:
        checkpoint.run.frozen = [name for name in names if name not in model.trained and len(states[name]) == 1]
    model.add_the_rest(weights=not sliced)


def _read_folder(checkpoint: DeepSpeedCheckpoint, folder: Path, model: ModelStates, sliced: bool) -> set[str]:
    name, states = folder.name, {file.removesuffix(".pt") for file in names_in(folder) if file.endswith(".pt")}
    if WEIGHT_STATE not in states:
        raise CheckpointError(f"{folder} lacks {WEIGHT_STATE}.pt. {_CONVERT_AGAIN}")
    for state in (WEIGHT_STATE, *sorted(states - {WEIGHT_STATE})):  # the weight's shape is that of its states
        with interpreting(folder / f"{state}.pt"):
            file = checkpoint.file(folder / f"{state}.pt")
            entries = file.content if isinstance(file.content, dict) else {"param": file.content}
            view, bare = entries["param"], not isinstance(file.content, dict)
            if state != WEIGHT_STATE and (
                isinstance(view, int | float) or state == "step" or (bare and not view.shape)
            ):
                checkpoint.run.scalars.setdefault(name, {})[state] = scalar(file, state, view)
                continue
            if state == WEIGHT_STATE:
                shape, flat = _shape_of(view.shape, entries, bare, model.trained.get(name), sliced)
                vocabulary = bool(entries.get("vocab_tensor"))
            if math.prod(view.shape) != math.prod(shape):
                raise CheckpointError(f"{file.path} has the shape {view.shape}, not {shape}. {_CONVERT_AGAIN}")
            key = Key("weight", name) if state == WEIGHT_STATE else Key("state", name, state)
            checkpoint.add(key, shape, Unsplit(file.locate(view)), flat, vocabulary)
    return states


def _shape_of(
    stored: Shape, entries: dict[str, Any], bare: bool, listed: Shape | None, sliced: bool
) -> tuple[Shape, bool]:
    """A weight's shape, and whether only its number of elements is known.

    The converter has put fused parts (`param_n_sub_params`, `sub_param_shape`) in the plain model's order along
    `cat_dim`, and how to cut them again is a policy's business. But `sub_param_shape` may leave its own view behind.
    """
    if entries.get("vocab_tensor") or not (bare or entries.get("sub_param_shape")):
        return stored, False
    if listed is not None and not sliced:
        return listed, False
    if listed is not None and len(listed) == len(stored) and sum(map(int.__ne__, listed, stored)) <= 1:
        return stored, False
    return (math.prod(stored),), True


def _read_optimizer(checkpoint: DeepSpeedCheckpoint, model: ModelStates, path: Path) -> None:
    run, file = checkpoint.run, checkpoint.file(path)
    entries = file.content
    run.stage, run.loss_scale = stage_of(entries, default=None), loss_scale_of(entries)
    if run.stage in (1, 2) and model.setting("zero_optimization", "round_robin_gradients") and run.data_size != 1:
        raise CheckpointError(
            f"{checkpoint.path} was converted from a run with round_robin_gradients, whose tensors ds_to_universal "
            "scrambles. Load the ZeRO folder that it came from, which shardwise reads directly."
        )
    inner = entries.get("optimizer_state_dict", {})  # from stage 3, where no weight has a step of its own
    for group in entries.get("param_groups") or inner.get("param_groups", ()):
        numbers = [number for number in group["params"] if model.flat_shapes]
        run.groups.append(group_of(file, group, (name for number in numbers for name in model.flat_shapes[number])))
        for number in numbers:
            if scalars := scalars_of_flat_state(file, inner.get("state", {}).get(number, {})):
                for name in model.flat_shapes[number]:
                    run.scalars.setdefault(name, dict(scalars))
