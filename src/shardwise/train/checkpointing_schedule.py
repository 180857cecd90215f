"""Loading the scheduler, and with it the place on the learning rate's curve."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from shardwise.checkpoint.contents import Checkpoint
from shardwise.errors import CheckpointError

NO_SCHEDULER = "Pass load_lr_scheduler_states=False to start the schedule afresh."


class ScheduleLoad:
    """Constructing it changes nothing."""

    def __init__(self, scheduler: Any, checkpoint: Checkpoint, notes: list[str]) -> None:
        self._scheduler, self._path, self._state = scheduler, checkpoint.path, checkpoint.run.scheduler or {}
        saved, own = checkpoint.run.scheduler_class, type(scheduler).__name__
        if not hasattr(scheduler, "load_state_dict") or not hasattr(scheduler, "state_dict"):
            raise CheckpointError(f"{own} lacks state_dict or load_state_dict. {NO_SCHEDULER}")
        # Torch's schedulers take any dict, so another's state would silently become theirs.
        theirs, ours = set(self._state), set(scheduler.state_dict())
        other = f"{self._path} holds the state of {saved or 'another scheduler'}, but the scheduler is {own}."
        if saved != own and theirs != ours and (saved is not None or theirs.isdisjoint(ours)):
            raise CheckpointError(f"{other} {NO_SCHEDULER}")
        if saved not in (None, own):
            notes.append(f"{other} It has taken that state, and goes on from the saved step along its own curve.")

    def restore(self, groups: list[dict[str, Any]], same_groups: bool, has_rates: bool, undo: ExitStack) -> None:
        """`has_rates` says whether the groups have got their saved rates back."""
        undo.callback(self._scheduler.load_state_dict, copy.deepcopy(self._scheduler.state_dict()))
        try:
            self._load(copy.deepcopy(self._state), same_groups)
            if same_groups and not has_rates and "_last_lr" in self._state:  # torch's set no rate until they step
                for group, rate in zip(groups, self._state["_last_lr"], strict=True):
                    group["lr"] = like(group["lr"], rate)
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise CheckpointError(
                f"The scheduler refuses the state in {self._path} ({error!r}). {NO_SCHEDULER}"
            ) from error

    def _load(self, state: Any, same_groups: bool) -> None:
        scheduler = self._scheduler
        if same_groups or not isinstance(scheduler, LRScheduler):
            scheduler.load_state_dict(state)
        elif isinstance(scheduler, ReduceLROnPlateau):
            scheduler.load_state_dict(state | {key: vars(scheduler)[key] for key in ("min_lrs", "_last_lr")})
        else:  # its state has a rate for each of the old groups, so this one is run up to the same point instead
            steps = _position(state) - _position(scheduler.state_dict())
            if steps < 0:
                raise ValueError("it has other groups, and is already past the saved step")
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)  # of stepping before the optimizer has
                for _ in range(steps):
                    scheduler.step()


def like(present: Any, saved: Any) -> Any:
    """A rate that is a tensor stays one, on its device, and a foreign format's list of betas becomes a tuple."""
    if isinstance(present, torch.Tensor):
        return torch.as_tensor(saved, dtype=present.dtype).to(present.device, copy=True)
    return tuple(saved) if isinstance(present, tuple) and isinstance(saved, list) else saved


def _position(state: Mapping[str, Any]) -> int:
    return state["last_epoch"] if "last_epoch" in state else _position(state["_schedulers"][0])
