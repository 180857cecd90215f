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

from shardwise.comm import Mesh
from shardwise.comm.buffers import Spec
from shardwise.errors import ConfigError, UsageError
from shardwise.kernels import AdamRule, AdamShard
from shardwise.kernels.moments import PackedShard
from shardwise.torch_internals import note_step, step_hooks
from shardwise.train.offload import updating
from shardwise.train.offload.offloader import Offloader
from shardwise.train.optim.lamb import Lamb, lamb_step
from shardwise.train.optim.muon import MOMENTUM, Muon, muon_step
from shardwise.train.optim.optimizers import PLAIN_ADAMS, UncorrectedAdam
from shardwise.train.optim.packed_state import PackedMoment, packed_zeros
from shardwise.train.zero.params import ShardedParam
from shardwise.train.zero.specs import MOMENT_CODES, gradient_specs, moment_specs

SCALAR_STATE = ("step", "mu_product", "eta", "mu")


_SO_LATE = 1 << 30  # a step at which the bias correction is exactly 1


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


def is_plain_adam(optimizer: optim.Optimizer) -> bool:
    options = ("amsgrad", "maximize", "differentiable", "capturable")
    unusual = any(group.get(option) for group in optimizer.param_groups for option in options)
    return type(optimizer) in PLAIN_ADAMS and not unusual


def choose_packed_state(optimizer: optim.Optimizer, params: Mapping[int, ShardedParam]) -> None:
    """For `optimizer_state: int8`. Vectors, and matrices whose rows are no whole blocks, keep fp32 moments."""
    if not is_plain_adam(optimizer) and not isinstance(optimizer, Muon):
        raise ConfigError(
            f"'shardwise.optimizer_state' is int8, which packs Adam's two moments, but the optimizer is "
            f"{type(optimizer).__name__} or has amsgrad or maximize. Use plain Adam, AdamW or Muon, or remove the key."
        )
    for group, sharded in optimized_params(optimizer, params):
        sharded.packs_state = sharded.has_whole_blocks and not group.get("use_muon")


class Updater:
    def __init__(
        self, optimizer: optim.Optimizer, params: Mapping[int, ShardedParam], offloader: Offloader, mesh: Mesh
    ) -> None:
        self._optimizer, self._params, self._offloader, self._mesh = optimizer, params, offloader, mesh
        self._stepping = False
        self.guard = optimizer.register_step_pre_hook(self._refuse_direct_step)

    def step(self, params: Sequence[ShardedParam], grad_scale: float) -> None:
        """Updates these parameters alone, so that a parameter with no gradient is neither decayed nor counted."""
        with self._offloader.updating():
            is_plain = is_plain_adam(self._optimizer) and not any(sharded.dtype.is_complex for sharded in params)
            if is_plain and not self._is_hooked():
                self._step_fused(params, grad_scale)
            elif isinstance(self._optimizer, Muon) and not self._is_hooked():
                self._step_muon(self._optimizer, params, grad_scale)
            elif type(self._optimizer) is Lamb and not self._is_hooked():
                self._step_lamb(self._optimizer, params, grad_scale)
            elif (
                isinstance(self._optimizer, Muon)
                or type(self._optimizer) is Lamb
                or any(sharded.packs_state for sharded in params)
            ):
                raise UsageError(
                    "Muon, Lamb and optimizer_state int8 run inside the engine, which calls no step hook and has no "
                    "amsgrad or maximize. Remove those, or use AdamW with its state in fp32."
                )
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

    def _step_muon(self, optimizer: Muon, params: Sequence[ShardedParam], grad_scale: float) -> None:
        members, offloader = self._members(params), self._offloader
        matrices = [(group, sharded) for group, sharded in members if group["use_muon"]]
        for _, sharded in matrices:
            if offloader.adopts_in_update(sharded):
                sharded.keep_edits(sharded.working)
            if not optimizer.state.get(sharded.param):
                optimizer.state[sharded.param][MOMENTUM] = self._zeros(gradient_specs([sharded]))[0]
        muon_step(optimizer, matrices, self._mesh, grad_scale)
        self._step_fused([sharded for group, sharded in members if not group["use_muon"]], grad_scale)

    def _step_lamb(self, optimizer: Lamb, params: Sequence[ShardedParam], grad_scale: float) -> None:
        for sharded in filter(self._offloader.adopts_in_update, params):
            sharded.keep_edits(sharded.working)
        self._add_moments([sharded for sharded in params if not optimizer.state.get(sharded.param)])
        lamb_step(optimizer, self._members(params), self._mesh, grad_scale)
        note_step(optimizer)

    def _zeros(self, specs: Sequence[Spec]) -> list[torch.Tensor]:
        return self._offloader.zeros(self._offloader.state, specs)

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
                step=_SO_LATE if type(self._optimizer) is UncorrectedAdam else int(state["step"]),
            )
            working = sharded.working if sharded.needs_separate_master and sharded.rounding is None else None
            moments = [self._as_kept(sharded, state, key) for key in MOMENT_CODES]
            if sharded.packs_state:
                parts = [part for each in moments for part in (each.codes, each.scales)]
                shard: Any = PackedShard(sharded.precise, sharded.grad, *parts, working=working)  # type: ignore[misc]
            else:
                shard = AdamShard(sharded.precise, sharded.grad, *moments, working=working)  # type: ignore[misc]
            jobs.append(updating.AdamJob(sharded, rule, shard))
        if self._offloader.active:
            updating.stream_adam(self._offloader, jobs, grad_scale)
        else:
            batches: dict[tuple[AdamRule, type, torch.dtype], list[Any]] = defaultdict(list)
            for _, rule, shard in jobs:
                batches[rule, type(shard), shard.weight.dtype].append(shard)
            for (rule, kind, _), shards in batches.items():
                updating.ADAM_STEPS[kind](shards, rule, grad_scale)
        note_step(self._optimizer)

    def _add_moments(self, params: Sequence[ShardedParam]) -> None:
        if not params:
            return
        parts = iter(self._zeros(moment_specs(params)))
        for sharded in params:
            state = self._optimizer.state[sharded.param] = {"step": torch.zeros((), dtype=torch.float32, device="cpu")}
            for key in MOMENT_CODES:
                state[key] = PackedMoment(next(parts), next(parts)) if sharded.packs_state else next(parts)

    def _as_kept(self, sharded: ShardedParam, state: dict[str, Any], key: str) -> Any:
        """A script may have put an fp32 moment in the place of a packed one."""
        if not isinstance(state[key], PackedMoment) and (packed := packed_zeros(sharded, key, self._zeros)) is not None:
            state[key] = packed.copy_(state[key])
        return state[key]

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
