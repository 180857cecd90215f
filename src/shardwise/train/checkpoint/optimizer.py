"""The optimizer in a checkpoint. State follows each weight by name, whatever groups it was and is in."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import optim

from shardwise.checkpoint.contents import Checkpoint, Key, OptimizerGroup, RunState
from shardwise.checkpoint.native.writer import Shard
from shardwise.comm.buffers import allocate, carve, packed_size
from shardwise.errors import CheckpointError
from shardwise.kernels import wide_dtype
from shardwise.train.checkpoint.hyperparameters import (
    CHOICES_OF_KERNEL,
    SCHEDULED,
    Changes,
    changed_options,
    describe_changes,
)
from shardwise.train.checkpoint.model import own_shard
from shardwise.train.checkpoint.scheduler import ScheduleLoad, like
from shardwise.train.offload.tensor import Offloaded, zeros_in
from shardwise.train.optim.packed_state import packed_zeros
from shardwise.train.optim.update import SCALAR_STATE, optimized_params
from shardwise.train.zero.params import ShardedParam
from shardwise.train.zero.state import Zero

Reader = Callable[[ShardedParam, Key, torch.Tensor], None]

_OPTIONAL_STATE = (
    (optim.Adam, "amsgrad", "max_exp_avg_sq"),
    (optim.RMSprop, "centered", "grad_avg"),
    (optim.RMSprop, "momentum", "momentum_buffer"),
)
_NO_OPTIMIZER = "Pass load_optimizer_states=False to start the optimizer afresh."


def capture_optimizer(
    zero: Zero, optimizer: torch.optim.Optimizer, names: dict[ShardedParam, str], run: RunState
) -> dict[Key, Shard]:
    shards, excluded = {}, set(run.excluded)
    run.optimizer = type(optimizer).__name__
    run.common_state = _common_state(zero, optimizer)
    members = {sharded for _, sharded in optimized_params(optimizer, zero.params)}
    for sharded, name in names.items():  # in the model's order: groups made from a set differ in theirs by rank
        if sharded not in members or name in excluded:
            continue
        for key, value in optimizer.state.get(sharded.param, {}).items():
            if _is_elementwise(sharded, key, value):
                shards[Key("state", name, key)] = own_shard(sharded, value)
            elif _hides_shards(sharded, value):
                raise CheckpointError(
                    f"Cannot save the optimizer's {key!r} for {name}, which holds tensors of another shape than the "
                    "weight's shard. Keep such state as one tensor a key, or "
                    "use ZeRO stage 0 without tensor parallelism."
                )
            else:
                run.scalars.setdefault(name, {})[key] = value
    for group in optimizer.param_groups:
        options = {key: value for key, value in group.items() if key not in ("params", "param_names")}
        run.groups.append(OptimizerGroup([names[zero.params[id(param)]] for param in group["params"]], options))
    return shards


def _common_state(zero: Zero, optimizer: torch.optim.Optimizer) -> dict[Any, Any]:
    name = type(optimizer).__name__
    common = {key: value for key, value in optimizer.state.items() if id(key) not in zero.params}
    if any(isinstance(key, torch.Tensor) and value for key, value in common.items()):
        raise CheckpointError(
            f"Cannot save {name}, which has state for a tensor that is no parameter of the model. Keep that in the "
            "state of the parameter that it belongs to."
        )
    overridden = type(optimizer).state_dict is not torch.optim.Optimizer.state_dict
    if overridden and (extra := optimizer.state_dict().keys() - {"state", "param_groups"}):
        raise CheckpointError(
            f"Cannot save {', '.join(sorted(map(repr, extra)))} of {name}.state_dict(). Keep that in the optimizer's "
            "`state` or `param_groups`."
        )
    return {key: value for key, value in common.items() if not isinstance(key, torch.Tensor)}


def _hides_shards(sharded: ShardedParam, value: Any) -> bool:
    """Whether state that only rank 0 would save may differ from rank to rank."""
    if sharded.layout.cut is None and (not sharded.layout.sharded or sharded.groups.summed_over == 1):
        return False
    if isinstance(value, list | tuple | dict):
        return any(_hides_shards(sharded, item) for item in (value.values() if isinstance(value, dict) else value))
    return isinstance(value, torch.Tensor) and value.numel() > 1


def _is_elementwise(sharded: ShardedParam, key: str, value: Any) -> bool:
    return isinstance(value, torch.Tensor) and tuple(value.shape) == sharded.kept_shape and key not in SCALAR_STATE


class OptimizerLoad:
    """Constructing it and `stage` change nothing."""

    def __init__(
        self,
        zero: Zero,
        scheduler: Any,
        configured: dict[str, Any],
        checkpoint: Checkpoint,
        saved_names: Mapping[ShardedParam, str],
        load_state: bool,
        load_scheduler: bool,
        notes: list[str],
    ) -> None:
        assert zero.optimizer is not None
        self._zero, self._optimizer = zero, zero.optimizer
        self._checkpoint, self._run, self._names = checkpoint, checkpoint.run, saved_names
        run, params = self._run, zero.params
        if load_state and run.unread_optimizer:
            raise CheckpointError(f"{run.unread_optimizer} {_NO_OPTIMIZER}")
        self._keys: dict[str, list[Key]] = defaultdict(list)
        for key in checkpoint.tensors:
            if key.kind == "state":
                self._keys[key.name].append(key)
        self._load_state = load_state and bool(run.groups or self._keys)
        self._has_options = any(group.options for group in run.groups)  # DeepSpeed's `elastic_checkpoint` saves none
        self._states: dict[ShardedParam, dict[str, Any]] = {}
        self._unstarted: list[ShardedParam] = []
        self._in_place: list[tuple[ShardedParam, Key]] = []

        # A foreign format lists no frozen weight in its groups, and a load that is not strict has strangers.
        compared = set(saved_names.values()).difference(run.frozen)
        groups = [{saved_names.get(params[id(p)]) for p in group["params"]} for group in self._optimizer.param_groups]
        self._same_groups = [names & compared for names in groups] == [set(g.members) & compared for g in run.groups]
        if self._load_state:
            self._check_optimizer()
            if not self._same_groups:
                notes.append("The optimizer's groups are not the saved ones, so they keep their own hyperparameters.")
        elif load_state:
            notes.append(f"{checkpoint.path} holds no optimizer state, so the optimizer is left as it was.")
        self._schedule = None
        if load_scheduler and scheduler is not None and run.scheduler is not None:
            self._schedule = ScheduleLoad(scheduler, checkpoint, configured["scheduler"], notes)
        elif load_scheduler and scheduler is not None:
            notes.append(f"{checkpoint.path} holds no scheduler state, so the schedule is left as it was.")
        elif load_scheduler and run.scheduler is not None:
            notes.append(
                f"{checkpoint.path} holds a schedule, but this engine has no scheduler, so the learning rate will stay "
                "as it is now. Give initialize the scheduler, or pass load_lr_scheduler_states=False to use the "
                "optimizer's own rate."
            )
        unscheduled = self._load_state and scheduler is None and (load_scheduler or run.scheduler is None)
        self._takes_rates = self._schedule is not None or unscheduled
        self._changes: list[Changes] = []
        if self._same_groups:
            changes = zip(self._optimizer.param_groups, changed_options(run, configured), strict=True)
            self._changes = [{k: v for k, v in each.items() if self._takes(group, k)} for group, each in changes]
            if load_scheduler:  # else the caller has said that the rates are its own business
                notes += self._tell_changes(has_scheduler=scheduler is not None)

    def stage(self, read: Reader) -> None:
        if not self._load_state:
            return
        members = {name for group in self._run.groups for name in group.members}.difference(self._run.frozen)
        fresh: list[tuple[ShardedParam, Key, torch.dtype]] = []
        zeros = functools.partial(self._zero.offloader.zeros, self._zero.offloader.state)
        for group, sharded in optimized_params(self._optimizer, self._zero.params):
            name = self._names.get(sharded)
            if name is None:
                continue
            if not (name in members or name in self._keys or name in self._run.scalars):
                # It was not being trained then, so any state is from later. But Adagrad's is there from the start.
                if self._optimizer.state.get(sharded.param, {}).get("step") != 0:
                    self._unstarted.append(sharded)
                continue
            scalars = self._run.scalars.get(name, {})
            state = self._states[sharded] = {key: self._scalar(key, value, group) for key, value in scalars.items()}
            for key in self._keys.get(name, ()):
                dtype, present = self._dtype(sharded, key), self._optimizer.state.get(sharded.param, {}).get(key.state)
                fits = _is_elementwise(sharded, key.state, present) and present.dtype == dtype
                if (packed := packed_zeros(sharded, key.state, zeros)) is not None:
                    read(sharded, key, values := torch.empty(packed.shape, dtype=dtype, device=packed.device))
                    state[key.state] = packed.copy_(values)  # one at a time, since all might not fit in fp32
                elif fits and (isinstance(present, Offloaded) or present.is_contiguous()):
                    read(sharded, key, torch.empty_like(present))
                    self._in_place.append((sharded, key))
                    state[key.state] = present
                else:
                    fresh.append((sharded, key, dtype))
        specs = [(sharded.kept_shape, dtype) for sharded, _, dtype in fresh]
        if (store := self._zero.offloader.state) is None:
            tensors = carve(allocate(packed_size(specs), self._zero.mesh.device), specs)
        else:
            tensors = zeros_in(store, specs)
        for (sharded, key, _), tensor in zip(fresh, tensors, strict=True):
            read(sharded, key, tensor)
            self._states[sharded][key.state] = tensor
        self._check_state()

    def restore_settings(self, undo: ExitStack) -> None:
        """The groups' hyperparameters, then the scheduler, which may set some of them again."""
        for group in self._optimizer.param_groups:
            undo.callback(_reset, group, dict(group))
        groups, schedule = self._optimizer.param_groups, self._schedule
        new_rates = any(key in SCHEDULED for changes in self._changes for key in changes)
        replays = schedule is not None and schedule.replays(self._same_groups, new_rates)
        if self._same_groups:
            for group, saved, changes in zip(groups, self._run.groups, self._changes, strict=True):
                options = {key: value for key, value in saved.options.items() if self._takes(group, key)}
                if "lr" in changes and "lr" in options and (schedule is not None or "initial_lr" in options):
                    old, new = changes["lr"]  # the schedule stays as far along as it was
                    options |= {"initial_lr": new} if "initial_lr" in options else {}
                    changes = changes | {"lr": (old, float(options["lr"]) * new / old if old else new)}
                options |= {key: new for key, (_, new) in changes.items() if new is not None}
                group.update({k: like(group.get(k), v) for k, v in options.items() if not (replays and k in SCHEDULED)})
        if schedule is not None:
            schedule.restore(groups, self._same_groups, self._has_options, replays, undo)

    def commit(self, read: Reader) -> None:
        for sharded, key in self._in_place:
            read(sharded, key, self._states[sharded][key.state])
        for sharded, state in self._states.items():
            self._optimizer.state.pop(sharded.param, None)
            if state:
                self._optimizer.state[sharded.param] = state
        for sharded in self._unstarted:
            self._optimizer.state.pop(sharded.param, None)
        if self._load_state and self._run.common_state is not None:
            states: dict[Any, Any] = self._optimizer.state
            present = {key: states.pop(key) for key in list(states) if not isinstance(key, torch.Tensor)}
            states.update({key: _placed(present.get(key), value) for key, value in self._run.common_state.items()})
        # Unfrozen midway in the saved run, and maybe not yet in this one: they need masters to keep their fp32 values.
        frozen = set(self._run.frozen)
        thawed = {
            sharded: sharded.param.requires_grad
            for sharded, name in self._names.items()
            if sharded in self._states and not sharded.trained and sharded.needs_separate_master and name not in frozen
        }
        for sharded in thawed:
            sharded.param.requires_grad_(True)  # or torch refuses the gradient hook
        self._zero.start_training(list(thawed))
        for sharded, wanted in thawed.items():
            sharded.param.requires_grad_(wanted)

    def _takes(self, group: dict[str, Any], key: str) -> bool:
        if key in SCHEDULED:
            return self._takes_rates
        if key in CHOICES_OF_KERNEL or key in ("params", "param_names") or not self._load_state:
            return False
        same_class = self._run.optimizer == type(self._optimizer).__name__ and bool(self._run.ranks)
        return same_class or (key in group and key != "decoupled_weight_decay")

    def _tell_changes(self, has_scheduler: bool) -> list[str]:
        notes, run, path = [], self._run, self._checkpoint.path
        scheduled = any("initial_lr" in group.options for group in run.groups)
        told = [{key: values for key, values in each.items() if key != "initial_lr"} for each in self._changes]
        if text := describe_changes([*told, self._schedule.changes if self._schedule else {}]):
            notes.append(f"Since {path} was saved, the config has changed {text}. The run goes on with the new.")
            if scheduled and not has_scheduler and any("lr" in each for each in told):
                notes[-1] += " If you load a scheduler's state yourself, its base_lrs are still the old rates."
        if run.configured is None:
            keys = (
                ("weight_decay",) if has_scheduler or run.scheduler is not None or scheduled else ("lr", "weight_decay")
            )
            unsure = [
                {
                    key: (group[key], saved.options[key])
                    for key in keys
                    if key in group.keys() & saved.options.keys() - changes.keys() and self._takes(group, key)
                    if group[key] != saved.options[key]
                }
                for group, saved, changes in zip(self._optimizer.param_groups, run.groups, self._changes, strict=True)
            ]
            if text := describe_changes(unsure):
                notes.append(
                    f"{path} changes {text}: it does not record whether its run was configured so. To go on with "
                    "your own values, set them in optimizer.param_groups after the load."
                )
        return notes

    def _check_optimizer(self) -> None:
        saved, classes = self._run.optimizer, type(self._optimizer).__mro__
        if saved is None:  # a foreign format may not say, but its groups tell Adam's kin from the rest
            kin = {"betas" in group for group in self._optimizer.param_groups}
            theirs = {"betas" in group.options for group in self._run.groups if group.options}
            states = {key.state for keys in self._keys.values() for key in keys}
            differs = not (theirs or ({"exp_avg" in states} if states else set())) <= kin
        else:
            differs = _family(saved) not in {_family(cls.__name__) for cls in classes}
        if differs:
            raise CheckpointError(
                f"{self._checkpoint.path} holds the state of {saved or 'another optimizer'}, but the optimizer is "
                f"{classes[0].__name__}. {_NO_OPTIMIZER}"
            )

    def _check_state(self) -> None:
        """An option that the saved run did not have may need state that torch makes only at the first step."""
        for group, sharded in optimized_params(self._optimizer, self._zero.params):
            restored = self._same_groups and self._has_options
            own = {key for changes in self._changes for key in changes} if restored else group.keys()
            needed = {"step", "exp_avg", "exp_avg_sq"} if isinstance(self._optimizer, optim.Adam) else set()
            for kind, option, key in _OPTIONAL_STATE:
                if isinstance(self._optimizer, kind) and option in own and group[option]:
                    needed.add(key)
            if (state := self._states.get(sharded)) and (lacking := needed - state.keys()):
                raise CheckpointError(
                    f"{self._checkpoint.path} has no {', '.join(sorted(lacking))} for {sharded.name}. {_NO_OPTIMIZER}"
                )

    def _dtype(self, sharded: ShardedParam, key: Key) -> torch.dtype:
        """State that had its weight's dtype has it again."""
        dtype = self._checkpoint.tensors[key].dtype
        weight = self._checkpoint.tensors.get(Key("weight", key.name))
        follows = isinstance(self._optimizer, optim.Adam) or (weight is not None and dtype == wide_dtype(weight.dtype))
        return wide_dtype(sharded.dtype) if follows else dtype

    def _scalar(self, key: str, value: Any, group: dict[str, Any]) -> Any:
        of_torch = any(cls.__module__.startswith("torch.optim.") for cls in type(self._optimizer).__mro__[:-2])
        if key == "step" and of_torch:  # DeepSpeed's optimizers count in an int
            value = value if isinstance(value, torch.Tensor) else torch.tensor(value, dtype=torch.float32, device="cpu")
        if not isinstance(value, torch.Tensor):
            return value
        on_host = key == "step" and not (group.get("capturable") or group.get("fused"))
        return value.to("cpu" if on_host else self._zero.mesh.device, copy=True)


def _family(class_name: str) -> str:
    """Equal for optimizers that keep the same state."""
    return re.sub("^(fused|deepspeedcpu)|(?<=adam)w$", "", class_name.lower())


def _placed(present: Any, saved: Any) -> Any:
    on_device = isinstance(present, torch.Tensor) and isinstance(saved, torch.Tensor)
    return saved.to(present.device) if on_device else saved


def _reset(group: dict[str, Any], content: dict[str, Any]) -> None:
    group.clear()
    group.update(content)
