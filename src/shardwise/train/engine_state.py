"""What an engine holds, and the calls that read its settings and counters."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from shardwise.config import Config
from shardwise.errors import ConfigError, UsageError
from shardwise.layout import TENSOR
from shardwise.train.checkpoint.saving import Checkpointer
from shardwise.train.loader import Loader
from shardwise.train.moq import MoQ, Sharpness
from shardwise.train.optim.loss_scale import LossScaler
from shardwise.train.optim.update import Updater
from shardwise.train.overrides import Override
from shardwise.train.zero.buffers import SharedBuffers
from shardwise.train.zero.state import Zero


class EngineState(nn.Module):
    def __init__(
        self,
        module: nn.Module,
        zero: Zero,
        config: Config,
        lr_scheduler: Any,
        source: Any,
        make_loader: Callable[..., Loader],
        moq: MoQ | None = None,
    ) -> None:
        super().__init__()
        self._make_loader, self._moq = make_loader, moq
        self.module, self.training = module, module.training
        self.optimizer, self.lr_scheduler, self.config = zero.optimizer, lr_scheduler, config.raw
        self._zero, self._settings, self._source, self._mesh = zero, config, source, zero.mesh
        self.device, self.local_rank = self._mesh.device, self._mesh.local_rank
        self.global_rank, self.world_size = self._mesh.rank, self._mesh.world_size
        self.data_rank, self.tensor_rank = self._mesh.data_rank, self._mesh.index(TENSOR)
        self.data_size, self.tensor_size = self._mesh.data_size, self._mesh.size(TENSOR)
        self.global_steps = self.global_samples = self.micro_steps = self.skipped_steps = 0
        self._updater = None if self.optimizer is None else Updater(self.optimizer, zero.params, zero.offloader)
        if self._updater is not None:
            clear = functools.partial(_clear_shards, zero)
            clearing = [Override(owner, "zero_grad", clear) for owner in (module, self.optimizer)]
            zero.attachments += [self._updater.guard, *clearing]
        self._scaler = LossScaler(config.fp16) if "fp16" in (config.precision, config.autocast_dtype) else None
        self._accumulation_steps = config.accumulation_steps
        self._accumulated = 0  # calls of `step` since the last update
        self._forced_boundary: bool | None = None
        self._loss_was_scaled = self._step_applied = self._overflow = self._holding_gradients = False
        self._grad_norm: float | None = None
        self.training_dataloader: Loader | None = None  # checkpoints keep its place in the data
        self._checkpointer = Checkpointer(self._mesh, source.transforms)
        self._shared_buffers = SharedBuffers(module, self._mesh)
        self._sharpness = Sharpness(moq, zero, module)
        if moq is not None:
            moq.start(zero)
        self._prepare_gradients()

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the coming `step` will update the weights."""
        if self._forced_boundary is not None:
            return self._forced_boundary
        return not self._settings.managed_accumulation or self._accumulated + 1 >= self._accumulation_steps

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        """From now on this, and not the count of micro-batches, decides whether `step` updates."""
        self._forced_boundary = bool(is_boundary)
        self._prepare_gradients()

    def set_train_batch_size(self, train_batch_size: int) -> None:
        """Changes the number of accumulation steps."""
        per_step = self._settings.micro_batch_size * self._mesh.data_size
        if train_batch_size < 1 or train_batch_size % per_step:
            raise ConfigError(f"{train_batch_size} is no multiple of {per_step}, the micro-batch size times data_size.")
        if self._accumulated:
            raise UsageError("Gradients are being accumulated. Change the batch size right after an update.")
        self._accumulation_steps = train_batch_size // per_step
        self._prepare_gradients()

    def train_batch_size(self) -> int:
        return self._settings.micro_batch_size * self._accumulation_steps * self._mesh.data_size

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._settings.micro_batch_size

    def gradient_accumulation_steps(self) -> int:
        return self._accumulation_steps

    def gradient_clipping(self) -> float:
        return self._settings.clip_norm

    def zero_optimization_stage(self) -> int:
        return self._settings.stage

    def fp16_enabled(self) -> bool:
        return self._settings.precision == "fp16"

    def bfloat16_enabled(self) -> bool:
        return self._settings.precision == "bf16"

    def get_lr(self) -> list[float]:
        return [] if self.optimizer is None else [group["lr"] for group in self.optimizer.param_groups]

    def get_global_grad_norm(self) -> float | None:
        """The norm at the last update, before clipping."""
        return self._grad_norm

    def was_step_applied(self) -> bool:
        """Whether the last `step` changed the weights."""
        return self._step_applied

    def quantization_bits(self) -> dict[str, int | None]:
        """By name, the present width of each weight that MoQ quantizes: None before its offset. Not collective."""
        return {} if self._moq is None else self._moq.bits()

    def _prepare_gradients(self) -> None:
        """Tells the reduction how to treat the next backward pass, which need not come through `backward`."""
        settings, gradients = self._settings, self._zero.gradients
        gradients.undivided_share = 1 / self._accumulation_steps
        accumulating = self._holding_gradients or not self.is_gradient_accumulation_boundary()
        gradients.deferred = settings.stage < 2 and accumulating and not settings.accumulate_in_fp32
        gradients.loss_scale = self._scaler.scale if self._scaler else 1.0
        if self.optimizer is not None:
            vars(self.optimizer).update(overflow=self._overflow, loss_scale=gradients.loss_scale)


def _clear_shards(zero: Zero, plain: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Around the model's and the optimizer's `zero_grad`."""
    gradients = zero.gradients
    gradients.check_separable()
    if not gradients.is_between_micro_batches:
        if args[0] if args else kwargs.get("set_to_none", True):
            gradients.drop()  # also on a rank that has shown none
        plain(*args, **kwargs)
