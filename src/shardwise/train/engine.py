"""The training engine, called as DeepSpeed's is."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from shardwise.errors import UsageError
from shardwise.torch_internals import tree_map_only
from shardwise.train.engine_files import EngineFiles
from shardwise.train.hessian import ShardedWeights
from shardwise.train.loader import Loader
from shardwise.train.memory_errors import pointing_to_plan
from shardwise.train.offload import on_demand
from shardwise.train.optim.update import optimized_params
from shardwise.train.zero.params import ShardedParam

HALF_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, None: None}
logger = logging.getLogger("shardwise")


class Engine(EngineFiles):
    """Made by `shardwise.initialize`. Every rank makes the same calls on it. Unknown names go to `module`."""

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if "module" not in self.__dict__.get("_modules", ()):
                raise
            return getattr(self.module, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.fp16_enabled() and self._settings.fp16.auto_cast:
            args, kwargs = tree_map_only(torch.Tensor, _halve, (args, kwargs))
        with ExitStack() as stack:
            stack.enter_context(pointing_to_plan())
            if self._zero.stage3 is not None:
                stack.enter_context(self._zero.stage3.running())
            if self._moq is not None:
                stack.enter_context(self._sharpness.recording())
            if self._settings.autocast_dtype is not None:
                stack.enter_context(torch.autocast(self.device.type, HALF_DTYPES[self._settings.autocast_dtype]))
            return self.module(*args, **kwargs)

    @pointing_to_plan()
    def backward(self, loss: torch.Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True) -> torch.Tensor:
        """Adds the gradients of `loss`, divided by the accumulation steps unless told not to, and returns that loss."""
        self._require_optimizer("backward")
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            given = f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
            raise UsageError(f"backward needs the loss as one number, not {given}. Pass labels, or take the mean.")
        self._zero.check_loss(loss)
        self._checkpointer.history.losses.append(loss.detach())
        loss = loss / self._accumulation_steps if scale_wrt_gas else loss
        self._zero.backward(self.scale(loss), self._sharpness.keep(loss) or retain_graph)
        return loss

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """What to call `.backward()` on in place of `engine.backward(loss)`. Only under fp16 is it not `loss`."""
        if self._scaler is None:
            return loss
        self._loss_was_scaled = True
        self._checkpointer.history.loss = loss.detach()
        return loss.float() * self._scaler.scale

    @pointing_to_plan()
    def step(self, lr_kwargs: Mapping[str, Any] | None = None) -> None:
        """Call after every micro-batch. At the end of an accumulation it clips, updates and clears the gradients."""
        self._require_optimizer("step")
        self._step_applied = False
        if updating := self.is_gradient_accumulation_boundary():
            with self._mesh.together("step"):
                self._update(lr_kwargs or {})
                self._shared_buffers.share()
        else:
            self._accumulated += 1
            self._zero.shown.reconcile()
            self._zero.gradients.commit()
        self.micro_steps += 1
        self._prepare_gradients()
        if updating:  # only then do all ranks meet
            self._checkpointer.poll()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the gradients, as `step` does itself. Between two micro-batches of an update, it does nothing."""
        if self._zero.gradients.is_between_micro_batches:
            return
        self._sharpness.forget()
        if set_to_none:
            self._zero.gradients.drop()
        else:
            type(self.module).zero_grad(self.module, set_to_none=False)

    def barrier(self) -> None:
        """Waits for all ranks. Unlike torch's barrier, it lends this rank's shards to those that still need them."""
        self._zero.shown.barrier()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in this block keep their gradients on this rank until a later one, or the update."""
        if self._settings.stage > 1:
            raise UsageError("no_sync keeps whole gradients, which stages 2 and 3 do not. Leave it out.")
        outer, self._holding_gradients = self._holding_gradients, True
        self._prepare_gradients()
        try:
            yield
        finally:
            self._holding_gradients = outer
            self._prepare_gradients()

    def deepspeed_io(
        self, dataset: Any, batch_size: int | None = None, *, collate_fn: Callable[[list[Any]], Any] | None = None
    ) -> Loader:
        """A loader of this rank's micro-batches, with the `collate_fn` and `seed` of `initialize`."""
        return self._make_loader(dataset, batch_size, collate_fn)

    def offload_states(
        self,
        include: Iterable[Any] | None = None,
        device: Any = "cpu",
        pin_memory: bool = True,
        non_blocking: bool = False,
    ) -> None:
        """Moves these kinds of shards, or all, to the host until `reload_states`. It always waits for the copies."""
        on_demand.offload_states(self._zero, include, device, pin_memory)

    def reload_states(self, non_blocking: bool = False) -> None:
        """Brings back what `offload_states` moved."""
        on_demand.reload_states(self._zero)

    def destroy(self) -> None:
        """Stops training. The model keeps its weights, and from now on its gradients stay in `p.grad`."""
        self._zero.release()
        self._checkpointer.close()

    def _weight_holder(self) -> ShardedWeights:
        """How `shardwise.curvature` sees an engine."""
        return ShardedWeights(self._zero)

    def _require_optimizer(self, call: str) -> None:
        if self._updater is None or self._zero.released:
            cause = "was destroyed" if self._zero.released else "has no optimizer"
            raise UsageError(
                f"Cannot call {call}: this engine {cause}. Call initialize with an optimizer, as an argument or in "
                "the config."
            )

    def _refuse_strangers(self) -> None:
        """Nothing would average the gradient of a parameter that the engine does not know."""
        for name, param in self.module.named_parameters():
            if id(param) not in self._zero.params and param.grad is not None:
                raise UsageError(f"{name} joined the model after initialize. Call initialize after adding it.")

    def _update(self, lr_kwargs: Mapping[str, Any]) -> None:
        assert self.optimizer is not None
        zero = self._zero
        self._refuse_strangers()
        zero.shown.reconcile()
        members = {sharded for _, sharded in optimized_params(self.optimizer, zero.params)}
        listed = [sharded for sharded in zero.params.values() if sharded in members]  # in one order on all ranks
        untrained = (sharded for sharded in listed if not sharded.trained)
        zero.start_training([sharded for sharded in untrained if sharded.param.requires_grad or sharded in zero.shown])
        zero.gradients.finish("step")
        norm, used = zero.gradients.survey([sharded for sharded in listed if sharded.trained])
        if used and self._scaler is not None and not self._loss_was_scaled:
            raise UsageError("Under fp16 the loss must be scaled. Use engine.backward(loss) or engine.scale(loss).")
        self._grad_norm = norm / zero.gradients.loss_scale
        self._overflow = not math.isfinite(norm)
        self._checkpointer.history.skipped_in_a_row = (
            self._checkpointer.history.skipped_in_a_row + 1 if self._overflow else 0
        )
        if self._overflow:
            self._skip()
        else:
            self._take_step(used, self._grad_norm, lr_kwargs)
        zero.gradients.clear()
        self._sharpness.forget()
        self._accumulated, self._loss_was_scaled = 0, False
        self.global_steps += 1
        self.global_samples += self.train_batch_size()
        if self._scaler is not None:
            self._scaler.update(self._overflow)

    def _take_step(self, params: list[ShardedParam], norm: float, lr_kwargs: Mapping[str, Any]) -> None:
        assert self._updater is not None
        limit = self._settings.clip_norm
        clipping = max(1.0, (norm + 1e-6) / limit) if limit else 1.0
        if self._settings.stage == 0:  # every rank updates every row, so it needs the other ranks' sums too
            self._zero.all_gather(params, lambda sharded: sharded.gather_into(sharded.grad, sharded.grad))
        self._sharpness.measure()
        changed = params if self._moq is None else self._moq.advance(params)
        with self._zero.state_as_shards(), self._zero.changing(changed, updating=True):
            self._updater.step(params, 1 / (clipping * self._zero.gradients.loss_scale))
        self._checkpointer.history.updated.update(params)
        if self.lr_scheduler is not None:
            self.lr_scheduler.step(**lr_kwargs)
        self._step_applied = True

    def _skip(self) -> None:
        self.skipped_steps += 1
        scale = f" at loss scale {self._zero.gradients.loss_scale:g}" if self._scaler else ""
        level = logging.WARNING if self.global_rank == 0 else logging.INFO
        logger.log(level, "Skipped step %d: its gradients are not finite%s.", self.global_steps + 1, scale)


def _halve(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.half() if tensor.is_floating_point() else tensor
