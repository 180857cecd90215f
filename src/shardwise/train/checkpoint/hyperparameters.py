"""The hyperparameters that a run was built with. A resume tells by them what its config has changed.

The saved values alone cannot tell that, since a schedule or the script may have moved them.
"""

from typing import Any

import torch

from shardwise.checkpoint.contents import RunState
from shardwise.train.optim.schedules import Schedule

CHOICES_OF_KERNEL = ("foreach", "fused", "capturable", "differentiable")
SCHEDULED = ("lr", "initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum")
_PROGRESS = ("last_epoch", "last_batch_iteration", "_step_count", "_last_lr")

Changes = dict[str, tuple[Any, Any]]  # by key, the old value and the new


def configured(optimizer: torch.optim.Optimizer | None, scheduler: Any) -> dict[str, Any]:
    """Call it before the first step. A group's `lr` is the one that its schedule is based on."""
    groups = []
    for index, group in enumerate(() if optimizer is None else optimizer.param_groups):
        options = {k: v for k, v in group.items() if k not in ("params", "param_names", *CHOICES_OF_KERNEL)}
        if isinstance(scheduler, Schedule) and index < len(scheduler.peaks):
            options["lr"] = scheduler.peaks[index]
        elif "initial_lr" in group:
            options["lr"] = group["initial_lr"]
        groups.append(_plain(options))
    return {"groups": groups, "scheduler": _plain(scheduler.state_dict()) if hasattr(scheduler, "state_dict") else None}


def changed_options(run: RunState, own: dict[str, Any]) -> list[Changes]:
    """For each of the saved groups. Where a checkpoint has no record, torch's schedulers have kept the first rate."""
    changes: list[Changes] = [{} for _ in run.groups]
    for index, (group, new) in enumerate(zip(run.groups, own["groups"], strict=False)):
        first = _plain(group.options.get("initial_lr"))
        if run.configured is None:
            old = {"lr": first, "initial_lr": first} if first is not None and "initial_lr" in new else {}
        else:
            old = dict(*run.configured["groups"][index : index + 1])
        if first not in (None, old.get("lr")):  # a scheduler that the script made later has set rates of its own
            old.pop("lr", None)
        changes[index] = differences(old, new)
    return changes


def differences(old: Any, new: Any) -> Changes:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return {}
    return {key: (old[key], value) for key, value in new.items() if key in old and old[key] != value}


def with_changes(saved: Any, present: Any, old: Any, new: Any) -> Any:
    """A scheduler's `saved` state, but for the parts in which it was built otherwise: those stay as at `present`."""
    if old == new:
        return saved
    if all(isinstance(each, dict) for each in (saved, present, old, new)):
        changed = differences(old, new).keys() & saved.keys() & present.keys()
        return saved | {key: with_changes(saved[key], present[key], old[key], new[key]) for key in changed}
    if all(isinstance(each, list) and len(each) == len(saved) for each in (saved, present, old, new)):
        return list(map(with_changes, saved, present, old, new))
    return present


def describe_changes(changes: list[Changes]) -> str:
    parts = (f"{key} from {old} to {new}" for each in changes for key, (old, new) in each.items())
    return ", ".join(dict.fromkeys(parts))


def _plain(value: Any) -> Any:
    """What can be compared after a save: numbers, text and containers of them."""
    if isinstance(value, torch.Tensor):
        return value.item() if value.numel() == 1 else None
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items() if type(key) in (str, int) and key not in _PROGRESS}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return float(value) if value == value else None
    return value if type(value) in (bool, int, str) else None
