"""What Megatron's files record about their run, held against the list that names them."""

import re
import warnings
from collections.abc import Sequence
from typing import Any

from shardwise.errors import ModelError
from shardwise.storage.inert import Foreign
from shardwise.storage.statefile import StateFile

VERSION_KEY = "checkpoint_version"
_RANK = re.compile(r"mp_rank_([0-9]+)")
_NEWEST = 3  # it changed what is saved, but not the order of any rows


def argument(file: StateFile, *names: str) -> int | None:
    """A number among the command-line arguments that were saved, under the first of its names that is there."""
    args = file.entries.get("args")
    values = args.attributes if isinstance(args, Foreign) else args if isinstance(args, dict) else {}
    return next((values[name] for name in names if type(values.get(name)) is int), None)


def check_ranks(files: Sequence[StateFile]) -> None:
    """That they are all the tensor ranks of one save, in order."""
    first = files[0]
    if (stages := argument(first, "pipeline_model_parallel_size") or 1) > 1:
        raise ModelError(
            f"{first.path} is from a run with {stages} pipeline stages, and holds only some layers. "
            "Join the stages with Megatron's checkpoint converter."
        )
    for size in (
        first.entries.get("mp_world_size"),
        argument(first, "tensor_model_parallel_size", "model_parallel_size"),
    ):
        if type(size) is int and size != len(files):
            raise ModelError(
                f"{first.path} is one of {size} tensor-parallel slices, but {len(files)} file(s) were given. "
                'Give a checkpoint JSON of the "type" "Megatron" that lists them all.'
            )
    numbers = [int(found[-1]) for file in files if (found := _RANK.findall("/".join(file.path.parts[-2:])))]
    if len(numbers) == len(files) > 1 and numbers != list(range(len(files))):
        raise ModelError(f"The files are those of the ranks {numbers}. List one for each rank, in order from 0.")
    for file in files[1:]:
        for key in ("iteration", "global_steps", VERSION_KEY):
            ours, theirs = (_plain(each.entries.get(key)) for each in (first, file))
            if ours != theirs:
                raise ModelError(f"{key} is {ours} in {first.path} and {theirs} in {file.path}. List one save's files.")
        if odd := sorted(first.tensors.keys() ^ file.tensors.keys()):
            raise ModelError(f"{odd[0]} is in only one of {first.path} and {file.path}. List one save's files.")


def version_of(file: StateFile, listed: float | None) -> float:
    """The file's own record counts, as lists say 1.0 by habit: DeepSpeed joins the files of 1.0 and 2.0 alike."""
    recorded = _plain(file.entries.get(VERSION_KEY))
    if recorded is not None and listed is not None and (recorded == 0) != (listed == 0):
        raise ModelError(
            f'{file.path} has the checkpoint version {recorded:g}, but its list says {listed:g}. Correct "version".'
        )
    version = next(each for each in (recorded, listed, 0) if each is not None)
    if version not in range(_NEWEST + 1):
        raise ModelError(f"{file.path} is said to be of Megatron's version {version:g}. Known are 0, 1.0, 2.0 and 3.0.")
    if recorded is None and listed in (None, 1):
        warnings.warn(
            f"{file.path} records no checkpoint version, so its query, key and value rows are taken to be in the order "
            f'of version {version:g}. If they go head by head, as in later Megatron, give "version": 2.0.',
            stacklevel=2,
        )
    return version


def _plain(value: Any) -> float | None:
    return value if isinstance(value, int | float) else None
