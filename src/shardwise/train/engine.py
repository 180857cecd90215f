"""The training engine, called as DeepSpeed's is."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from shardwise.checkpoint.exporting import export_folder
from shardwise.config import Config
from shardwise.errors import ConfigError, UsageError
from shardwise.train.checkpointing import Saver
from shardwise.train.checkpointing_load import LoadOptions, load
from shardwise.train.checkpointing_state import Parts
from shardwise.train.clearing import ClearsShardsToo
from shardwise.train.loader import Loader
from shardwise.train.loss_check import LossCheck
from shardwise.train.loss_scale import LossScaler
from shardwise.train.memory_errors import pointing_to_plan
from shardwise.train.moq import MoQ
from shardwise.train.sharding import Sharding
from shardwise.train.slots import Slot
from shardwise.train.update import Updater, optimized_slots
from shardwise.train.whole import read_weight, save_state_dict

HALF_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, None: None}
logger = logging.getLogger("shardwise")


class Engine(nn.Module):
    """Made by `shardwise.initialize`. Every rank makes the same calls on it. Unknown names go to `module`."""

    def __init__(
        self,
        module: nn.Module,
        sharding: Sharding,
        config: Config,
        lr_scheduler: Any,
        source: Any,
        make_loader: Callable[..., Loader],
        moq: MoQ | None = None,
    ) -> None:
        super().__init__()
        self._make_loader, self._moq = make_loader, moq
        self.module, self.training = module, module.training
        self.optimizer, self.lr_scheduler, self.config = sharding.optimizer, lr_scheduler, config.raw
        self._sharding, self._settings, self._source, self._mesh = sharding, config, source, sharding.mesh
        self.device, self.local_rank = self._mesh.device, self._mesh.local_rank
        self.global_rank, self.world_size = self._mesh.rank, self._mesh.world_size
        self.data_rank, self.tensor_rank = self._mesh.coord
        self.data_size, self.tensor_size = self._mesh.data_size, self._mesh.tensor_size
        self.global_steps = self.global_samples = self.micro_steps = self.skipped_steps = 0
        self._updater = None if self.optimizer is None else Updater(self.optimizer, sharding.slots)
        if self._updater is not None:
            clearing = [
                ClearsShardsToo(owner, sharding.drop_uncommitted_gradients) for owner in (module, self.optimizer)
            ]
            sharding.attachments += [*self._updater.guards, *clearing]
        self._scaler = LossScaler(config.fp16) if "fp16" in (config.precision, config.autocast_dtype) else None
        self._check_loss = LossCheck(self._mesh)
        self._accumulation_steps = config.accumulation_steps
        self._accumulated = 0  # calls of `step` since the last update
        self._forced_boundary: bool | None = None
        self._loss_was_scaled = self._step_applied = self._overflow = self._holding_gradients = False
        self._grad_norm: float | None = None
        self.training_dataloader: Loader | None = None  # checkpoints keep its place in the data
        self._saver = Saver(self._mesh, source.transforms)
        self._prepare_gradients()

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
            if self._sharding.stage3 is not None:
                stack.enter_context(self._sharding.stage3.running())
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
        self._check_loss(loss)
        loss = loss / self._accumulation_steps if scale_wrt_gas else loss
        self._sharding.backward(self.scale(loss), retain_graph)
        return loss

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """What to call `.backward()` on in place of `engine.backward(loss)`. Only under fp16 is it not `loss`."""
        if self._scaler is None:
            return loss
        self._loss_was_scaled = True
        return loss.float() * self._scaler.scale

    @pointing_to_plan()
    def step(self, lr_kwargs: Mapping[str, Any] | None = None) -> None:
        """Call after every micro-batch. At the end of an accumulation it clips, updates and clears the gradients."""
        self._require_optimizer("step")
        self._step_applied = False
        if updating := self.is_gradient_accumulation_boundary():
            with self._mesh.together("step"):
                self._update(lr_kwargs or {})
        else:
            self._accumulated += 1
            self._sharding.gradients.commit()
        self.micro_steps += 1
        self._prepare_gradients()
        if updating:  # only then do all ranks meet
            self._saver.poll()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the gradients accumulated so far. `step` does this itself."""
        self._sharding.gradients.drop()

    def barrier(self) -> None:
        """Waits for all ranks. Unlike torch's barrier, it lends this rank's shards to those that still need them."""
        self._mesh.sync("barrier")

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

    def save_checkpoint(
        self,
        save_dir: str | os.PathLike[str],
        tag: str | int | None = None,
        client_state: Mapping[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
        *,
        asynchronous: bool = False,
        keep_last: int | None = None,
    ) -> bool:
        """Writes `save_dir/tag`, which loads on any number of ranks. The tag is by default `global_step<N>`.

        With `asynchronous`, returns once the state is copied. With `keep_last`, then removes all but that many tags.
        """
        self._saver.save(
            self._parts(),
            save_dir,
            tag,
            client_state,
            latest=save_latest,
            exclude_frozen=exclude_frozen_parameters,
            asynchronous=asynchronous,
            keep_last=keep_last,
        )
        return True

    def wait_for_checkpoint(self) -> None:
        """Returns when the save in the background, if any, is published. Raises its failure."""
        self._saver.wait()

    def load_checkpoint(
        self,
        load_dir: str | os.PathLike[str],
        tag: str | int | None = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: Callable[..., Any] | None = None,
    ) -> tuple[str, dict[str, Any]] | tuple[None, None]:
        """Loads ours or DeepSpeed's, saved on any number of ranks, and returns its path and `client_state`.

        With no tag it takes the newest sound checkpoint, or returns (None, None) if nothing was ever saved there.
        """
        self._saver.wait(load_dir)
        options = LoadOptions(
            load_module_strict, load_optimizer_states, load_lr_scheduler_states, load_module_only, custom_load_fn
        )
        loaded = load(self._parts(), load_dir, tag, options)
        if loaded is None:
            return None, None
        self._accumulated, self._loss_was_scaled = 0, False
        self.set_train_batch_size(loaded.batch_size or self.train_batch_size())
        return loaded.path, loaded.client_state

    def export(self, folder: str | os.PathLike[str], dtype: torch.dtype | None = None, *, merge: bool = False) -> None:
        """Writes a Hugging Face folder from rank 0, gathering one tensor at a time.

        Of a PEFT model it writes the adapters, or with `merge` the plain model that computes the same.
        """
        with self._mesh.together("export"):
            slots = {name: self._sharding.slots.get(id(p)) for name, p in self.module.named_parameters("", True, False)}

            def fetch(name: str) -> torch.Tensor:
                slot = slots.get(name)
                return (self.module.get_buffer(name) if slot is None else read_weight(self._sharding, slot)).cpu()

            writer, shapes = self.global_rank == 0, {key: s.plain_shape for key, s in self._sharding.slots.items()}
            export_folder(
                self.module, folder, fetch, writer=writer, dtype=dtype, source=self._source, merge=merge, shapes=shapes
            )

    def save_16bit_model(
        self,
        save_dir: str | os.PathLike[str],
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Writes one ordinary state dict, in the compute dtype. At stage 3 the config must allow gathering it."""
        if self._settings.stage == 3 and not self._settings.gather_16bit_on_save:
            logger.warning("Nothing was saved: set stage3_gather_16bit_weights_on_model_save, or call export.")
            return False
        with self._mesh.together("save_16bit_model"):
            save_state_dict(self.module, self._sharding, Path(save_dir, save_filename), exclude_frozen_parameters)
        return True

    def deepspeed_io(
        self, dataset: Any, batch_size: int | None = None, *, collate_fn: Callable[[list[Any]], Any] | None = None
    ) -> Loader:
        """A loader of this rank's micro-batches, with the `collate_fn` and `seed` of `initialize`."""
        return self._make_loader(dataset, batch_size, collate_fn)

    def destroy(self) -> None:
        """Stops training. The model keeps its weights, and from now on its gradients stay in `p.grad`."""
        self._sharding.release()
        self._saver.close()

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

    def _parts(self) -> Parts:
        objects = self.module, self._sharding, self, self.lr_scheduler, self._scaler, self.training_dataloader
        return Parts(*objects, self._settings, self._saver.history, self._accumulated > 0, self._moq)

    def _require_optimizer(self, call: str) -> None:
        if self._updater is None or self._sharding.released:
            cause = "was destroyed" if self._sharding.released else "has no optimizer"
            raise UsageError(
                f"Cannot call {call}: this engine {cause}. Call initialize with an optimizer, as an argument or in "
                "the config."
            )

    def _prepare_gradients(self) -> None:
        """Tells the reduction how to treat the next backward pass, which need not come through `backward`."""
        settings, gradients = self._settings, self._sharding.gradients
        ranks = 1 if settings.sum_gradients else self._mesh.data_size
        gradients.scale, gradients.undivided_share = 1 / ranks, 1 / self._accumulation_steps
        accumulating = self._holding_gradients or not self.is_gradient_accumulation_boundary()
        gradients.deferred = settings.stage < 2 and accumulating and not settings.accumulate_in_fp32
        self._sharding.loss_scale = self._scaler.scale if self._scaler else 1.0
        if self.optimizer is not None:
            vars(self.optimizer).update(overflow=self._overflow, loss_scale=self._sharding.loss_scale)

    def _update(self, lr_kwargs: Mapping[str, Any]) -> None:
        assert self.optimizer is not None
        sharding = self._sharding
        members = {slot for _, slot in optimized_slots(self.optimizer, sharding.slots)}
        listed = [slot for slot in sharding.slots.values() if slot in members]  # in one order on all ranks
        sharding.start_training([slot for slot in listed if slot.param.requires_grad and not slot.trained])
        sharding.gradients.finish("step")
        norm, used = sharding.gradients.survey([slot for slot in listed if slot.trained])
        if used and self._scaler is not None and not self._loss_was_scaled:
            raise UsageError("Under fp16 the loss must be scaled. Use engine.backward(loss) or engine.scale(loss).")
        self._grad_norm = norm / sharding.loss_scale
        self._overflow = not math.isfinite(norm)
        if self._overflow:
            self._skip()
        else:
            self._take_step(used, self._grad_norm, lr_kwargs)
        sharding.gradients.clear()
        self._accumulated, self._loss_was_scaled = 0, False
        self.global_steps += 1
        self.global_samples += self.train_batch_size()
        if self._scaler is not None:
            self._scaler.update(self._overflow)

    def _take_step(self, slots: list[Slot], norm: float, lr_kwargs: Mapping[str, Any]) -> None:
        assert self._updater is not None
        limit = self._settings.clip_norm
        clipping = max(1.0, (norm + 1e-6) / limit) if limit else 1.0
        if self._settings.stage == 0:  # every rank updates every row, so it needs the other ranks' sums too
            self._sharding.all_gather(slots, lambda slot: slot.gather_into(slot.grad, slot.grad))
        with self._sharding.changing(slots):
            self._updater.step(slots, 1 / (clipping * self._sharding.loss_scale))
        self._saver.history.updated.update(slots)
        if self.lr_scheduler is not None:
            self.lr_scheduler.step(**lr_kwargs)
        self._step_applied = True

    def _skip(self) -> None:
        self.skipped_steps += 1
        scale = f" at loss scale {self._sharding.loss_scale:g}" if self._scaler else ""
        level = logging.WARNING if self.global_rank == 0 else logging.INFO
        logger.log(level, "Skipped step %d: its gradients are not finite%s.", self.global_steps + 1, scale)


def _halve(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.half() if tensor.is_floating_point() else tensor
