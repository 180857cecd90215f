"""The user's optimizer and scheduler, with what an update of shards needs around them."""

import functools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from shardwise.config import Config
from shardwise.errors import UsageError
from shardwise.parallel.overrides import Override
from shardwise.train.optim.accumulation import Accumulation
from shardwise.train.optim.loss_scale import LossScaler
from shardwise.train.optim.update import Updater, optimized_params
from shardwise.train.zero.params import ShardedParam
from shardwise.train.zero.state import Zero

logger = logging.getLogger("shardwise")


class ShardedOptimizer:
    """An update is `reduce_gradients`, then `step` or `skip`, then `end_update`, on every rank."""

    def __init__(self, module: nn.Module, zero: Zero, settings: Config, scheduler: Any) -> None:
        self._zero, self.settings, self.scheduler = zero, settings, scheduler
        self.accumulation = Accumulation(settings, zero)
        self.scaler = LossScaler(settings.fp16) if "fp16" in (settings.precision, settings.autocast_dtype) else None
        self.global_steps = self.global_samples = self.micro_steps = self.skipped_steps = 0
        self.grad_norm: float | None = None  # at the last update, before clipping
        self.overflow = self._loss_was_scaled = False
        if zero.optimizer is not None:
            self._updater = Updater(zero.optimizer, zero.params, zero.offloader, zero.mesh)
            clear = functools.partial(_clear_shards, zero)
            clearing = [Override(owner, "zero_grad", clear) for owner in (module, zero.optimizer)]
            zero.attachments += [self._updater.guard, *clearing]
        self._show_loss_scale()

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        self._loss_was_scaled = True
        return loss if self.scaler is None else loss.float() * self.scaler.scale

    def reduce_gradients(self) -> list[ShardedParam]:
        """Sets `grad_norm` and `overflow`, and returns the optimizer's parameters that have a gradient on any rank."""
        zero = self._zero
        assert zero.optimizer is not None
        zero.shown.reconcile()
        members = {sharded for _, sharded in optimized_params(zero.optimizer, zero.params)}
        listed = [sharded for sharded in zero.params.values() if sharded in members]  # in one order on all ranks
        untrained = (sharded for sharded in listed if not sharded.trained)
        zero.start_training([sharded for sharded in untrained if sharded.param.requires_grad or sharded in zero.shown])
        zero.gradients.finish("step")
        norm, used = zero.gradients.survey([sharded for sharded in listed if sharded.trained])
        if used and self.scaler is not None and not self._loss_was_scaled:
            raise UsageError("Under fp16 the loss must be scaled. Use engine.backward(loss) or engine.scale(loss).")
        self.grad_norm = norm / zero.gradients.loss_scale
        self.overflow = not math.isfinite(norm)
        return used

    def clip_factor(self) -> float:
        """What the gradients are divided by, so that their norm stays within the config's limit."""
        assert self.grad_norm is not None
        return max(1.0, (self.grad_norm + 1e-6) / limit) if (limit := self.settings.clip_norm) else 1.0

    def step(self, params: Sequence[ShardedParam], clip_factor: float, changed: Sequence[ShardedParam]) -> None:
        """Updates `params`, and lets the model see the new values of all that are `changed`."""
        zero = self._zero
        if zero.stage == 0:  # every rank updates every row, so it needs the other ranks' sums too
            zero.all_gather(params, lambda sharded: sharded.gather_into(sharded.grad, sharded.grad))
        with zero.state_as_shards(), zero.changing(changed, updating=True):
            self._updater.step(params, 1 / (clip_factor * zero.gradients.loss_scale))

    def skip(self) -> None:
        self.skipped_steps += 1
        scale = f" at loss scale {self._zero.gradients.loss_scale:g}" if self.scaler else ""
        level = logging.WARNING if self._zero.mesh.rank == 0 else logging.INFO
        logger.log(level, "Skipped step %d: its gradients are not finite%s.", self.global_steps + 1, scale)

    def end_update(self) -> None:
        self.restart()
        self.global_steps += 1
        self.global_samples += self.accumulation.batch_size
        if self.scaler is not None:
            self.scaler.update(self.overflow)
            self._show_loss_scale()

    def restart(self) -> None:
        """Drops the gradients, and begins a new accumulation."""
        self.accumulation.restart()
        self._loss_was_scaled = False
        self._show_loss_scale()

    def _show_loss_scale(self) -> None:
        """To the reduction, and to scripts, which read it from the optimizer as in DeepSpeed."""
        scale = self._zero.gradients.loss_scale = self.scaler.scale if self.scaler else 1.0
        if self._zero.optimizer is not None:
            vars(self._zero.optimizer).update(overflow=self.overflow, loss_scale=scale)


def _clear_shards(zero: Zero, plain: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Around the model's and the optimizer's `zero_grad`."""
    gradients = zero.gradients
    gradients.check_separable()
    if not gradients.is_between_micro_batches:
        if args[0] if args else kwargs.get("set_to_none", True):
            gradients.drop()  # also on a rank that has shown none
        plain(*args, **kwargs)
