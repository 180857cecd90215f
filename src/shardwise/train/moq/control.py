"""Keeps an engine's working weights on the grids that the schedule names."""

from __future__ import annotations

import logging
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict
from typing import Any

import torch
from torch import nn

from shardwise.checkpoint.matching import logical_name
from shardwise.config import Config
from shardwise.config.moq import MoQSettings
from shardwise.errors import ConfigError, UsageError
from shardwise.loading.merging import has_adapter_layers
from shardwise.quant.calibrated.batches import InputBatch
from shardwise.quant.eigenvalue import relative
from shardwise.quant.moq.grid import MoqGrid
from shardwise.quant.moq.schedule import BitSchedule
from shardwise.quant.moq.selection import choose_blocks, choose_weights
from shardwise.quant.targets import find_targets
from shardwise.train.moq.adapters import folded_adapters
from shardwise.train.moq.curvature import LossRecorder
from shardwise.train.moq.weights import RoundedWeight, round_together
from shardwise.train.zero.params import ShardedParam
from shardwise.train.zero.state import Zero

logger = logging.getLogger("shardwise")
_THROUGH_THE_ENGINE = "call engine(...), not the model: for MoQ's eigenvalues, that selects plain attention."


def prepare_moq(
    model: nn.Module, blocks: Mapping[str, nn.Module], params: Mapping[int, ShardedParam], config: Config, seed: int
) -> MoQ | None:
    """Before the model is split and placed. It changes only the parameters."""
    if config.moq is None:
        return None
    if any(sharded.packing is not None for sharded in params.values()):
        raise ConfigError("MoQ rounds the base from its floats, so that cannot be packed already. Drop --base-bits.")
    return MoQ(model, blocks, params, config.moq, seed)


class MoQ:
    """All methods that change weights are collective."""

    _zero: Zero
    _recorder: LossRecorder

    def __init__(
        self,
        model: nn.Module,
        blocks: Mapping[str, nn.Module],
        params: Mapping[int, ShardedParam],
        settings: MoQSettings,
        seed: int,
    ) -> None:
        self.settings, chosen = settings, choose_weights(model, settings, logical_name)
        self.weights: dict[ShardedParam, RoundedWeight] = {}
        for name, (param, _, groups) in chosen.items():
            sharded = params[id(param)]
            sharded.rounding = self.weights[sharded] = RoundedWeight(name, sharded, groups)
        self.adapters = folded_adapters(model, params, self.weights) if has_adapter_layers(model) else []
        # Whether each matrix that inference can pack is stored transposed. Only the unsplit model tells.
        self.transposed = {
            params[id(target.param)]: target.transposed for target in find_targets(model) if not target.experts
        }
        self.blocks = choose_blocks(model, blocks, settings.eigenvalue, logical_name) if settings.eigenvalue else {}
        homes = {id(param): name for name, block in reversed(self.blocks.items()) for param in block.parameters()}
        block_of = {name: homes[id(each.param)] for name, each in chosen.items() if id(each.param) in homes}
        if settings.eigenvalue and not block_of:
            raise ConfigError(
                "No quantized weight is in a block whose eigenvalue is measured, so the eigenvalues would change "
                "nothing. Set eigenvalue.layer_name to the blocks' list, or switch eigenvalue off."
            )
        self.schedule = BitSchedule(settings, chosen, block_of, seed)
        self._adapter_of = {adapter.base: adapter for adapter in self.adapters}
        self._in_floats = self._saw_forward = False

    def start(self, model: nn.Module, zero: Zero) -> None:
        self._zero, self._recorder, weights = zero, LossRecorder(zero, model), self.weights.values()
        splits = zero.mesh.on_any_rank([weight.share.splits_groups() for weight in weights])
        for weight, is_split in zip(weights, splits, strict=True):
            weight.is_split = is_split
        for adapter in self.adapters:
            adapter.attach(zero)
        zero.round_weights = self._round
        self.refresh()

    def bits(self) -> dict[str, int | None]:
        return {sharded.name: weight.grid.bits if weight.grid else None for sharded, weight in self.weights.items()}

    def state_dict(self) -> dict[str, Any]:
        """With the present grids, for readers that have no schedule."""
        grids = {w.name: asdict(w.grid) | {"float_share": w.float_share} for w in self.weights.values() if w.grid}
        return self.schedule.state_dict() | {"grids": grids} | ({"folds_adapters": True} if self.adapters else {})

    def recording(self) -> AbstractContextManager[None]:
        """Around a forward pass, which the steps that set a period differentiate twice."""
        if not (torch.is_grad_enabled() and self.schedule.wants_curvature()):
            return nullcontext()
        self._saw_forward = True
        return self._recorder.recording()

    def wants_logits(self) -> bool:
        """Whether the coming forward passes must return real ones."""
        settings = self.settings.eigenvalue
        return settings is not None and settings.measure == "fisher" and self.schedule.wants_curvature()

    def note_output(self, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        if torch.is_grad_enabled() and self.wants_logits():
            self._recorder.draw(InputBatch("the batch", args, kwargs), output, self.schedule.updates)

    def keep_loss(self, loss: torch.Tensor) -> bool:
        """Returns whether the loss's graph must outlive its backward pass."""
        if wanted := self.schedule.wants_curvature():
            self._recorder.add(loss, 1.0)
        return wanted

    def forget_losses(self) -> None:
        self._saw_forward = False
        self._recorder.clear()

    def advance(self, updated: Sequence[ShardedParam]) -> list[ShardedParam]:
        """Before an update that will be applied. Returns what it changes, and what it leaves off the grid."""
        if self.schedule.wants_curvature():
            self._measure_curvature()
        if dropped := self.schedule.advance():
            widths = Counter(self.schedule.courses[name].bits for name in dropped)
            counts = ", ".join(f"{count} weight(s) to {bits} bits" for bits, count in sorted(widths.items()))
            self._tell(self.settings.verbose, f"MoQ, update {self.schedule.updates}: {counts}.")
        changing = {sharded for sharded, weight in self.weights.items() if self._is_stale(weight)}.union(updated)
        return [sharded for sharded in self._zero.params.values() if sharded in changing]

    def refresh(self, params: Sequence[ShardedParam] | None = None) -> None:
        self._zero.mesh.barrier("rounding the weights")  # no rank is still gathering from this one
        with self._zero.changing(list(self.weights) if params is None else params):
            pass

    @contextmanager
    def loading(self, in_floats: bool) -> Iterator[None]:
        """Around a load. A user's function can only write exact values into weights that are `in_floats`."""
        if in_floats and self.adapters:
            raise ConfigError("custom_load_fn would see weights with MoQ's adapters folded in. Load without it.")
        self._in_floats = in_floats
        try:
            if in_floats:
                self.refresh()
            yield
        except Exception:
            self._in_floats = False
            if in_floats:
                self.refresh()
            raise
        self._in_floats = False
        self.refresh([sharded for sharded, weight in self.weights.items() if weight.adapter or self._is_stale(weight)])

    def _tell(self, verbose: bool, message: str) -> None:
        if self._zero.mesh.rank == 0:
            logger.log(logging.WARNING if verbose else logging.INFO, "%s", message)

    def _measure_curvature(self) -> None:
        settings, update = self.settings.eigenvalue, self.schedule.updates + 1
        assert settings is not None
        is_fisher = settings.measure == "fisher"
        try:
            if is_fisher:
                eigenvalues = self._recorder.fisher(self.blocks)
            else:
                eigenvalues = self._recorder.top_eigenvalues(self.blocks, settings.tol, settings.max_iter)
        except UsageError as error:  # the same object goes on, since it knows that all ranks have raised it
            advice = "switch MoQ's eigenvalue off." if self._saw_forward else _THROUGH_THE_ENGINE
            error.args = (f"{error} Or {advice}",)
            raise
        if any(eigenvalues.values()):
            # A mean eigenvalue is tiny in a large block, so what counts as zero goes by the largest.
            unit = max(filter(math.isfinite, eigenvalues.values()), default=0.0) if is_fisher else 1.0
            sharpness = relative(eigenvalues.values(), settings.stability * unit)
            self.schedule.set_sharpness(dict(zip(eigenvalues, sharpness, strict=True)))
            listed = ", ".join(f"{name} {value:.3g}" for name, value in eigenvalues.items())
            kind = "Fisher matrix's mean" if is_fisher else "top"
            self._tell(settings.verbose, f"MoQ, update {update}: the {kind} eigenvalues are {listed}.")
        elif self._zero.mesh.rank == 0:
            logger.warning(
                "MoQ found no curvature in any block at update %d, so it has no new eigenvalues to go by. They are "
                "measured on %s, for weights that are not frozen.",
                update,
                f"{'the output of engine(...) that leads to ' * is_fisher}the loss that is given to engine.backward",
            )

    def _wanted(self, weight: RoundedWeight) -> tuple[MoqGrid | None, float]:
        grid = None if self._in_floats else self.schedule.grid(weight.name)
        return grid, 0.0 if grid is None else self.schedule.float_share(weight.name)

    def _is_stale(self, weight: RoundedWeight) -> bool:
        return self._wanted(weight) != (weight.grid, weight.float_share)

    def _round(self, params: Sequence[ShardedParam]) -> None:
        weights = [self.weights[sharded] for sharded in params]
        for weight in (weight for weight in weights if weight.sharded in self._adapter_of):
            weight.adapter = self._adapter_of[weight.sharded]
            weight.adapter.gather()
        round_together(self._zero.mesh, [(weight, *self._wanted(weight)) for weight in weights])
