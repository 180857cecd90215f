"""Writing any checkpoint in DeepSpeed's universal format, one tensor at a time."""

import json
import logging
import math
import os
from collections import OrderedDict, defaultdict
from pathlib import Path
from typing import Any

import torch

from shardwise.checkpoint.contents import Checkpoint, Key, OptimizerGroup
from shardwise.checkpoint.deepspeed.folders import (
    MODEL_FILE,
    UNIVERSAL_FOLDER,
    UNIVERSAL_OPTIMIZER_FILE,
    rank_model_file,
)
from shardwise.checkpoint.deepspeed.model_states import own_keys
from shardwise.checkpoint.deepspeed.reader import as_checkpoint_errors
from shardwise.checkpoint.deepspeed.universal import WEIGHT_STATE
from shardwise.checkpoint.folder import LATEST_UNIVERSAL
from shardwise.checkpoint.state_dict import extra_state_key
from shardwise.errors import CheckpointError
from shardwise.storage.durable import sync, writing
from shardwise.storage.publishing import publishing

_RELEASE = "0.20.3"  # whose loader this is written for; DeepSpeed refuses a checkpoint that names none
_SUB_GROUP_SIZE = 1_000_000_000  # its default
# How an update is computed, and not what: the optimizer on the other side knows best.
_IMPLEMENTATION = ("fused", "foreach", "capturable", "differentiable", "param_names")
logger = logging.getLogger("shardwise")


def write_universal(source: Checkpoint, folder: str | os.PathLike[str], tag: str) -> Path:
    """Returns the tag's folder, which must not exist yet. It appears whole or not at all, and then is the latest."""
    root = Path(folder)
    _check_names(source)
    with as_checkpoint_errors(), writing(root):
        with publishing(root / tag) as draft:
            (draft / UNIVERSAL_FOLDER).mkdir(parents=True)
            _write_weights(source, draft / UNIVERSAL_FOLDER)
            _save(_optimizer_state(source), draft / UNIVERSAL_FOLDER / UNIVERSAL_OPTIMIZER_FILE)
            model_states = _model_states(source)
            for name in (MODEL_FILE, rank_model_file(0)):  # stage 3 looks for the second
                _save(model_states, draft / name)
            if (model := source.run.huggingface) is not None:
                (draft / "config.json").write_text(json.dumps(model.config, indent=2) + "\n", encoding="utf-8")
            (draft / LATEST_UNIVERSAL).write_text(tag, encoding="utf-8")
            if is_unpublished(root / tag):
                (root / tag).rename(draft.with_name(".discarded"))
        (root / tag / LATEST_UNIVERSAL).replace(root / LATEST_UNIVERSAL)
        sync(root)
    _tell_what_stays_behind(source)
    return root / tag


def is_unpublished(folder: Path) -> bool:
    """Whether a conversion was killed before it had moved the pointer to this tag out of the tag's own folder."""
    return all(map(os.path.isfile, (folder / LATEST_UNIVERSAL, folder / UNIVERSAL_FOLDER / UNIVERSAL_OPTIMIZER_FILE)))


def _check_names(source: Checkpoint) -> None:
    """They become names of folders and files."""
    for key in source.tensors:
        parts = () if key.kind == "buffer" else (key.name, key.state) if key.kind == "state" else (key.name,)
        for part in (*parts, *source.run.scalars.get(key.name, ())):
            if not part or part.startswith(".") or "/" in part or "\0" in part or len(os.fsencode(part)) > 250:
                raise CheckpointError(f"DeepSpeed names a file after {part!r}, which cannot be one. Rename it.")


def _write_weights(source: Checkpoint, root: Path) -> None:
    states: dict[str, dict[str, Key]] = defaultdict(dict)
    for key in source.tensors:
        if key.kind != "buffer":
            states[key.name][key.state or WEIGHT_STATE] = key
    # DeepSpeed flattens a group, so all its weights need the same states and one step. One that never had a gradient
    # has neither here.
    kinds: dict[str, frozenset[str]] = {}
    steps: dict[str, int] = {}
    for group in source.run.groups:
        members = _trained(source, group)
        kinds |= dict.fromkeys(members, frozenset(state for name in members for state in states[name]))
        if (step := _step(source, members)) is not None:
            steps |= dict.fromkeys(members, step)
    for name, keys in states.items():
        (root / name).mkdir()
        stored = source.tensors[keys[WEIGHT_STATE]]
        for state in sorted(kinds.get(name, keys)):
            tensor = source.read(keys[state]) if state in keys else torch.zeros(stored.shape, device="cpu")
            entries: dict[str, Any] = {"param": tensor.float() if tensor.is_floating_point() else tensor}
            _save(entries | ({"vocab_tensor": True} if stored.vocabulary else {}), root / name / f"{state}.pt")
            del tensor, entries
        if name in steps:
            _save(torch.tensor(float(steps[name]), device="cpu"), root / name / "step.pt")


def _trained(source: Checkpoint, group: OptimizerGroup) -> list[str]:
    frozen = set(source.run.frozen)
    return [name for name in group.members if name not in frozen and Key("weight", name) in source.tensors]


def _step(source: Checkpoint, names: list[str]) -> int | None:
    scalars = (source.run.scalars.get(name, {}) for name in names)
    return max((int(each["step"]) for each in scalars if "step" in each), default=None)


def _groups(source: Checkpoint) -> list[OptimizerGroup]:
    """DeepSpeed drops an empty group."""
    return [
        OptimizerGroup(members, {key: value for key, value in group.options.items() if key not in _IMPLEMENTATION})
        for group in source.run.groups
        if (members := _trained(source, group))
    ]


def _shared_options(groups: list[OptimizerGroup]) -> dict[str, Any]:
    first = groups[0].options if groups else {}
    return {key: value for key, value in first.items() if all(repr(g.options.get(key)) == repr(value) for g in groups)}


def _optimizer_state(source: Checkpoint) -> dict[str, Any]:
    groups = _groups(source)
    names = [name for group in groups for name in group.members]
    # Stage 3 puts this one object into the state of every flat buffer. With several, a tensor would be advanced once
    # by each of them. With one it can be a tensor, the only form that torch's unfused Adam takes.
    step: Any = _step(source, names) or 0
    if len(groups) == 1 and sum(math.prod(source.tensors[Key("weight", n)].shape) for n in names) < _SUB_GROUP_SIZE:
        step = torch.tensor(float(step), device="cpu")
    # It also gives every group the options of the first, so that one lists only what all have in common.
    stage3 = {"state": {0: {"step": step}}, "param_groups": [_shared_options(groups)]}
    param_groups = [group.options | {"params": [index]} for index, group in enumerate(groups)]
    return {"ds_version": _RELEASE, "param_groups": param_groups, "optimizer_state_dict": stage3}


def _model_states(source: Checkpoint) -> dict[str, Any]:
    run = source.run
    module: dict[str, Any] = {}
    for key, stored in source.tensors.items():
        if key.kind != "state":  # a weight has an empty placeholder, as at stage 3
            module[key.name] = source.read(key) if key.kind == "buffer" else torch.empty(0, dtype=stored.dtype)
    module |= {name: torch.empty(0) for name in run.excluded}
    module |= {alias: module[name] for alias, name in run.ties.items() if name in module}
    buffers = [name for name in module if Key("buffer", run.ties.get(name, name)) in source.tensors]
    module |= {extra_state_key(name): state for name, state in run.extra_state.items()}
    own = own_keys(module)
    if taken := sorted(own.intersection(run.client_state)):
        logger.warning("Left out of client_state, as DeepSpeed has entries of its own by these names: %s.", taken)
    return {key: value for key, value in run.client_state.items() if key not in own} | {
        "module": module,
        "buffer_names": buffers,
        "param_shapes": [
            OrderedDict((name, torch.Size(source.tensors[Key("weight", name)].shape)) for name in group.members)
            for group in _groups(source)
        ],
        "shared_params": {alias: name for alias, name in run.ties.items() if alias not in buffers},
        "optimizer": None,
        "lr_scheduler": run.scheduler,
        "global_steps": run.global_steps,
        "global_samples": run.global_samples,
        "skipped_steps": run.skipped_steps,
        "dp_world_size": 1,
        "mp_world_size": 1,
        "ds_config": {},
        "ds_version": _RELEASE,
    }


def _tell_what_stays_behind(source: Checkpoint) -> None:
    run, groups = source.run, _groups(source)
    if run.loss_scale is not None:
        logger.warning("The loss scale (%g) stays behind: DeepSpeed starts from its config's.", run.loss_scale["scale"])
    if run.common_state:
        logger.warning("The optimizer's state that belongs to no weight stays behind: %s.", list(run.common_state))
    if run.frozen:
        logger.warning("DeepSpeed does not restore frozen weights from this format. Build the model with them.")
    if any(len({_step(source, [name]) for name in group.members}) > 1 for group in groups):
        logger.warning(
            "Some weights have had fewer updates than others. DeepSpeed counts for a group, so all get the most."
        )
    if groups and "lr" not in _shared_options(groups):
        logger.warning("The groups' rates differ. At stage 3, DeepSpeed keeps those that its optimizer was built with.")


def _save(value: Any, path: Path) -> None:
    with path.open("wb") as file:
        try:
            torch.save(value, file)
        except RuntimeError as error:  # torch hides the system's error behind one of its own
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise
