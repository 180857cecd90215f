"""The scheduler in a checkpoint, and with it the place on the learning rate's curve."""

import copy
import warnings
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from shardwise.checkpoint.contents import Checkpoint, RunState
from shardwise.errors import CheckpointError
from shardwise.train.checkpoint.hyperparameters import differences, with_changes

NO_SCHEDULER = "Pass load_lr_scheduler_states=False to start the schedule afresh."


def capture_scheduler(scheduler: Any, run: RunState) -> None:
    run.scheduler_class = type(scheduler).__name__
    if not hasattr(scheduler, "state_dict"):
        raise CheckpointError(f"Cannot save the scheduler: give {run.scheduler_class} a state_dict method.")
    run.scheduler = scheduler.state_dict()


class ScheduleLoad:
    """Constructing it changes nothing. `settings` are those that the scheduler was made with."""

    def __init__(self, scheduler: Any, checkpoint: Checkpoint, settings: Any, notes: list[str]) -> None:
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
        recorded = checkpoint.run.configured if saved == own else None
        # Without a record, torch's schedulers still tell the rates that they began with.
        first = {"base_lrs": self._state.get("base_lrs")} if "base_lrs" in self._state else None
        self._settings = first if recorded is None else recorded["scheduler"], settings
        self.changes = {key: pair for key, pair in differences(*self._settings).items() if key != "base_lrs"}

    def replays(self, same_groups: bool, new_rates: bool) -> bool:
        """Whether the saved state is of other groups or another curve, and this scheduler is run up to its step."""
        if not isinstance(self._scheduler, LRScheduler) or isinstance(self._scheduler, ReduceLROnPlateau):
            return False
        if same_groups and (new_rates or self.changes):
            with suppress(KeyError):
                return self._steps_behind() >= 0
        return not same_groups

    def restore(
        self, groups: list[dict[str, Any]], same_groups: bool, has_rates: bool, replays: bool, undo: ExitStack
    ) -> None:
        """`has_rates` says whether the groups have got their saved rates back."""
        undo.callback(self._scheduler.load_state_dict, copy.deepcopy(self._scheduler.state_dict()))
        try:
            if replays:
                self._replay()
            else:
                self._load(groups, same_groups, has_rates)
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise CheckpointError(
                f"The scheduler refuses the state in {self._path} ({error!r}). {NO_SCHEDULER}"
            ) from error

    def _load(self, groups: list[dict[str, Any]], same_groups: bool, has_rates: bool) -> None:
        scheduler, state = self._scheduler, copy.deepcopy(self._state)
        if not same_groups and isinstance(scheduler, ReduceLROnPlateau):
            state |= {key: vars(scheduler)[key] for key in ("min_lrs", "_last_lr")}
        elif same_groups and differences(*self._settings):
            state = with_changes(state, scheduler.state_dict(), *self._settings)
        if same_groups and has_rates and isinstance(scheduler, LRScheduler) and "_last_lr" in state:
            state["_last_lr"] = [copy.copy(group["lr"]) for group in groups]
        scheduler.load_state_dict(state)
        if same_groups and not has_rates and "_last_lr" in self._state:  # torch's set no rate until they step
            for group, rate in zip(groups, self._state["_last_lr"], strict=True):
                group["lr"] = like(group["lr"], rate)

    def _replay(self) -> None:
        if (steps := self._steps_behind()) < 0:
            raise ValueError("it has other groups, and is already past the saved step")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # of stepping before the optimizer has
            for _ in range(steps):
                self._scheduler.step()

    def _steps_behind(self) -> int:
        return _position(self._state) - _position(self._scheduler.state_dict())


def like(present: Any, saved: Any) -> Any:
    """A rate that is a tensor stays one, on its device, and a foreign format's list of betas becomes a tuple."""
    if isinstance(present, torch.Tensor):
        return torch.as_tensor(saved, dtype=present.dtype).to(present.device, copy=True)
    return tuple(saved) if isinstance(present, tuple) and isinstance(saved, list) else saved


def _position(state: Mapping[str, Any]) -> int:
    return state["last_epoch"] if "last_epoch" in state else _position(state["_schedulers"][0])
