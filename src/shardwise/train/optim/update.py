"""Runs the optimizer on this rank's shards.

The optimizer stays the user's: its groups list the model's parameters, and during a step `state[p]` holds this rank's
part of the state. Only for the length of its own `step` do the master shards take the parameters' places.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import optim

from shardwise.errors import ConfigError, UsageError
from shardwise.kernels import AdamRule, AdamShard, adam_step
from shardwise.torch_internals import note_step, step_hooks
from shardwise.train.offload import updating
from shardwise.train.offload.offloader import Offloader
from shardwise.train.optim.optimizers import PLAIN_ADAMS
from shardwise.train.zero.params import ShardedParam
from shardwise.train.zero.specs import moment_specs

SCALAR_STATE = ("step", "mu_product", "eta", "mu")


def optimized_params(
    optimizer: optim.Optimizer, params: Mapping[int, ShardedParam]
) -> Iterator[tuple[dict[str, Any], ShardedParam]]:
    for number, group in enumerate(optimizer.param_groups):
        for param in group["params"]:
            if id(param) not in params:
                raise ConfigError(
                    f"Group {number} of the optimizer has a tensor of shape {tuple(param.shape)} that is no parameter "
                    "of the model. Make the optimizer after the last change to the model, and before initialize."
                )
            yield group, params[id(param)]


class Updater:
    def __init__(self, optimizer: optim.Optimizer, params: Mapping[int, ShardedParam], offloader: Offloader) -> None:
        self._optimizer, self._params, self._offloader = optimizer, params, offloader
        self._stepping = False
        self.guard = optimizer.register_step_pre_hook(self._refuse_direct_step)

    def step(self, params: Sequence[ShardedParam], grad_scale: float) -> None:
        """Updates these parameters alone, so that a parameter with no gradient is neither decayed nor counted."""
        with self._offloader.updating():
            if self._is_plain_adam() and not any(sharded.dtype.is_complex for sharded in params):
                self._step_fused(params, grad_scale)
            elif not self._offloader.active:
                self._step_at_once(params, grad_scale)
            elif updating.updates_each_alone(self._optimizer) and not self._is_hooked():
                with self._allowing_steps():
                    updating.stream_steps(self._offloader, self._optimizer, self._members(params), grad_scale)
            else:
                self._step_offloaded_at_once(params, grad_scale)

    def _members(self, params: Sequence[ShardedParam]) -> list[tuple[dict[str, Any], ShardedParam]]:
        chosen = set(params)
        return [member for member in optimized_params(self._optimizer, self._params) if member[1] in chosen]

    def _step_offloaded_at_once(self, params: Sequence[ShardedParam], grad_scale: float) -> None:
        """Right for any optimizer, but slow: each of its operators fetches and stores its own operands."""
        offloader, states = self._offloader, self._optimizer.state
        for sharded in filter(offloader.adopts_in_update, params):
            sharded.keep_edits(sharded.working)
        unstarted = [sharded for sharded in params if not states.get(sharded.param)]
        with updating.NewStateIn(offloader.state, unstarted) if offloader.state and unstarted else nullcontext():
            self._step_at_once(params, grad_scale)
        for sharded in params:
            updating.offload_state(offloader, offloader.state, sharded, states.get(sharded.param, {}))
        offloader.drain()

    def _step_at_once(self, params: Sequence[ShardedParam], grad_scale: float) -> None:
        with self._on_masters(), self._allowing_steps():
            for sharded in params:
                sharded.precise.grad = sharded.grad.mul_(grad_scale) if grad_scale != 1 else sharded.grad
            self._optimizer.step()
        for sharded in params:
            sharded.precise.grad = None
            sharded.working.copy_(sharded.precise)

    def _is_hooked(self) -> bool:
        return len(step_hooks(self._optimizer)) > 1

    def _is_plain_adam(self) -> bool:
        optimizer = self._optimizer
        options = ("amsgrad", "maximize", "differentiable", "capturable")
        unusual = any(group.get(option) for group in optimizer.param_groups for option in options)
        return type(optimizer) in PLAIN_ADAMS and not self._is_hooked() and not unusual

    def _step_fused(self, params: Sequence[ShardedParam], grad_scale: float) -> None:
        states = self._optimizer.state
        self._add_moments([sharded for sharded in params if not states.get(sharded.param)])
        jobs = []
        for group, sharded in self._members(params):
            state = states[sharded.param]
            state["step"] = state["step"].cpu() + 1
            rule = AdamRule(
                *map(float, (group["lr"], *group["betas"], group["eps"], group["weight_decay"])),  # type: ignore[arg-type]
                decoupled=group["decoupled_weight_decay"],  # type: ignore[misc]
                step=int(state["step"]),
            )
            working = sharded.working if sharded.needs_separate_master and sharded.rounding is None else None
            shard = AdamShard(sharded.precise, sharded.grad, state["exp_avg"], state["exp_avg_sq"], working)
            jobs.append(updating.AdamJob(sharded, rule, shard))
        if self._offloader.active:
            updating.stream_adam(self._offloader, jobs, grad_scale)
        else:
            batches: dict[tuple[AdamRule, torch.dtype], list[AdamShard]] = defaultdict(list)
            for _, rule, shard in jobs:
                batches[rule, shard.weight.dtype].append(shard)
            for (rule, _), shards in batches.items():
                adam_step(shards, rule, grad_scale)
        note_step(self._optimizer)

    def _add_moments(self, params: Sequence[ShardedParam]) -> None:
        if not params:
            return
        moments = iter(self._offloader.zeros(self._offloader.state, moment_specs(params)))
        for sharded in params:
            step = torch.zeros((), dtype=torch.float32, device="cpu")
            self._optimizer.state[sharded.param] = {"step": step, "exp_avg": next(moments), "exp_avg_sq": next(moments)}

    @contextmanager
    def _allowing_steps(self) -> Iterator[None]:
        self._stepping = True
        try:
            yield
        finally:
            self._stepping = False

    @contextmanager
    def _on_masters(self) -> Iterator[None]:
        optimizer = self._optimizer
        states, listed = optimizer.state, [group["params"] for group in optimizer.param_groups]
        masters = {param: self._params[id(param)].precise for params in listed for param in params}
        optimizer.state = defaultdict(dict, {masters.get(key, key): state for key, state in states.items()})
        for group, params in zip(optimizer.param_groups, listed, strict=True):
            group["params"] = [masters[param] for param in params]
        try:
            yield
        finally:
            params_by_master = {master: param for param, master in masters.items()}
            states.update({params_by_master.get(key, key): state for key, state in optimizer.state.items()})
            optimizer.state = states
            for group, params in zip(optimizer.param_groups, listed, strict=True):
                group["params"] = params

    def _refuse_direct_step(self, *_: Any) -> None:
        if not self._stepping:
            raise UsageError("The engine holds this optimizer's gradients. Call engine.step(), not optimizer.step().")
