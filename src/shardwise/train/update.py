"""Runs the optimizer on this rank's shards.

The optimizer stays the user's: its groups list the model's parameters, and during a step `state[p]` holds this rank's
part of the state. Only for the length of its own `step` do the master shards take the parameters' places.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import optim

from shardwise.errors import ConfigError, UsageError
from shardwise.kernels import AdamRule, AdamShard, adam_step
from shardwise.train.offload import updating
from shardwise.train.offload.residence import Residence
from shardwise.train.optimizers import PLAIN_ADAMS
from shardwise.train.slots import Slot

_SCALAR_STATE = ("step", "mu_product", "eta", "mu")


def optimized_slots(optimizer: optim.Optimizer, slots: Mapping[int, Slot]) -> Iterator[tuple[dict[str, Any], Slot]]:
    for number, group in enumerate(optimizer.param_groups):
        for param in group["params"]:
            if id(param) not in slots:
                raise ConfigError(
                    f"Group {number} of the optimizer has a tensor of shape {tuple(param.shape)} that is no parameter "
                    "of the model. Make the optimizer after the last change to the model, and before initialize."
                )
            yield group, slots[id(param)]


class Updater:
    def __init__(self, optimizer: optim.Optimizer, slots: Mapping[int, Slot], residence: Residence) -> None:
        self._optimizer, self._slots, self._residence = optimizer, slots, residence
        self._stepping = False
        self.guard = optimizer.register_step_pre_hook(self._refuse_direct_step)

    def step(self, slots: Sequence[Slot], grad_scale: float) -> None:
        """Updates these slots alone, so that a parameter with no gradient is neither decayed nor counted."""
        with self._residence.updating():
            self._step(slots, grad_scale)

    def _step(self, slots: Sequence[Slot], grad_scale: float) -> None:
        if self._is_plain_adam() and not any(slot.dtype.is_complex for slot in slots):
            self._step_fused(slots, grad_scale)
        elif not self._residence.active:
            self._step_at_once(slots, grad_scale)
        elif updating.updates_each_alone(self._optimizer) and not self._is_hooked():
            chosen = set(slots)
            members = [member for member in optimized_slots(self._optimizer, self._slots) if member[1] in chosen]
            with self._allowing_steps():
                updating.stream_steps(self._residence, self._optimizer, members, grad_scale)
        else:
            self._step_offloaded_at_once(slots, grad_scale)

    def _step_offloaded_at_once(self, slots: Sequence[Slot], grad_scale: float) -> None:
        """Right for any optimizer, but slow: each of its operators fetches and stores its own operands."""
        residence, states = self._residence, self._optimizer.state
        for slot in filter(residence.adopts_in_update, slots):
            slot.keep_edits(slot.working)
        unstarted = [slot for slot in slots if not states.get(slot.param)]
        with updating.NewStateIn(residence.state, unstarted) if residence.state and unstarted else nullcontext():
            self._step_at_once(slots, grad_scale)
        for slot in slots:
            updating.offload_state(residence, residence.state, slot, states.get(slot.param, {}))
        residence.drain()

    def _step_at_once(self, slots: Sequence[Slot], grad_scale: float) -> None:
        with self._on_masters(), self._allowing_steps():
            for slot in slots:
                slot.precise.grad = slot.grad.mul_(grad_scale) if grad_scale != 1 else slot.grad
            self._optimizer.step()
        for slot in slots:
            slot.precise.grad = None
            slot.working.copy_(slot.precise)

    def _is_hooked(self) -> bool:
        return len(self._optimizer._optimizer_step_pre_hooks) > 1 or bool(self._optimizer._optimizer_step_post_hooks)

    def _is_plain_adam(self) -> bool:
        optimizer = self._optimizer
        options = ("amsgrad", "maximize", "differentiable", "capturable")
        unusual = any(group.get(option) for group in optimizer.param_groups for option in options)
        return type(optimizer) in PLAIN_ADAMS and not self._is_hooked() and not unusual

    def _step_fused(self, slots: Sequence[Slot], grad_scale: float) -> None:
        states, chosen = self._optimizer.state, set(slots)
        self._add_moments([slot for slot in slots if not states.get(slot.param)])
        jobs = []
        for group, slot in optimized_slots(self._optimizer, self._slots):
            if slot not in chosen:
                continue
            state = states[slot.param]
            state["step"] = state["step"].cpu() + 1
            rule = AdamRule(
                *map(float, (group["lr"], *group["betas"], group["eps"], group["weight_decay"])),  # type: ignore[arg-type]
                decoupled=group["decoupled_weight_decay"],  # type: ignore[misc]
                step=int(state["step"]),
            )
            working = slot.working if slot.needs_separate_master and slot.rounding is None else None
            shard = AdamShard(slot.precise, slot.grad, state["exp_avg"], state["exp_avg_sq"], working)
            jobs.append(updating.AdamJob(slot, rule, shard))
        if self._residence.active:
            updating.stream_adam(self._residence, jobs, grad_scale)
        else:
            batches: dict[tuple[AdamRule, torch.dtype], list[AdamShard]] = defaultdict(list)
            for _, rule, shard in jobs:
                batches[rule, shard.weight.dtype].append(shard)
            for (rule, _), shards in batches.items():
                adam_step(shards, rule, grad_scale)
        self._optimizer._opt_called = True  # type: ignore[attr-defined]  # or torch's schedulers warn

    def _add_moments(self, slots: Sequence[Slot]) -> None:
        if not slots:
            return
        specs = [(slot.kept_shape, slot.precise.dtype) for slot in slots for _ in range(2)]
        moments = iter(self._residence.zeros(self._residence.state, specs))
        for slot in slots:
            step = torch.zeros((), dtype=torch.float32, device="cpu")
            self._optimizer.state[slot.param] = {"step": step, "exp_avg": next(moments), "exp_avg_sq": next(moments)}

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
        masters = {param: self._slots[id(param)].precise for params in listed for param in params}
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
