"""The training engine, called as DeepSpeed's is. It holds the parts, and says in which order they work."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardwise.config import Config
from shardwise.errors import UsageError
from shardwise.layout import SEQUENCE, TENSOR
from shardwise.materialize import Source
from shardwise.nn.masks import document_masks
from shardwise.parallel.experts import ExpertParallel
from shardwise.storage.location import Location, refuse_url
from shardwise.torch_internals import tree_map_only
from shardwise.train.checkpoint.checkpointer import Checkpointer, LoadOptions, SaveOptions
from shardwise.train.exporting import export
from shardwise.train.generation import HybridGeneration
from shardwise.train.loader import Loader
from shardwise.train.memory_errors import pointing_to_plan
from shardwise.train.monitor import Monitor
from shardwise.train.moq import MoQ
from shardwise.train.moq.curvature import ShardedWeights
from shardwise.train.offload import on_demand
from shardwise.train.optim.sharded import ShardedOptimizer
from shardwise.train.zero.buffers import SharedBuffers
from shardwise.train.zero.state import Zero
from shardwise.train.zero.whole import save_state_dict

HALF_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, None: None}


def _held_by(part: str, name: str) -> Any:
    """An attribute of one of the parts, which scripts read and set on the engine."""
    return property(
        lambda engine: getattr(getattr(engine, part), name),
        lambda engine, value: setattr(getattr(engine, part), name, value),
    )


class Engine(nn.Module):
    """Made by `shardwise.initialize`. Every rank makes the same calls on it. Unknown names go to `module`.

    Its parts are `zero` (with `zero.offloader`), `optim`, `checkpointer`, `monitor` and `moq`. They are the
    library's, and may change.
    """

    global_steps: int = _held_by("optim", "global_steps")
    global_samples: int = _held_by("optim", "global_samples")
    micro_steps: int = _held_by("optim", "micro_steps")
    skipped_steps: int = _held_by("optim", "skipped_steps")
    lr_scheduler: Any = _held_by("optim", "scheduler")
    training_dataloader: Loader | None = _held_by("checkpointer", "loader")

    def __init__(
        self,
        module: nn.Module,
        zero: Zero,
        settings: Config,
        lr_scheduler: Any,
        source: Source,
        make_loader: Callable[..., Loader],
        moq: MoQ | None,
        experts: ExpertParallel,
    ) -> None:
        super().__init__()
        self.module, self.training, self.optimizer, self.config = module, module.training, zero.optimizer, settings.raw
        self._settings, self._source, self._make_loader, self._step_applied = settings, source, make_loader, False
        mesh = zero.mesh
        self.device, self.local_rank = mesh.device, mesh.local_rank
        self.global_rank, self.world_size = mesh.rank, mesh.world_size
        self.data_rank, self.data_size = mesh.data_rank, mesh.data_size
        self.tensor_rank, self.tensor_size = mesh.index(TENSOR), mesh.size(TENSOR)
        self.sequence_rank, self.sequence_size = mesh.index(SEQUENCE), mesh.size(SEQUENCE)
        self.expert_size = experts.size

        self.zero, self.moq, self._experts = zero, moq, experts
        self.optim = ShardedOptimizer(module, zero, settings, lr_scheduler)
        self.checkpointer = Checkpointer(zero, self.optim, moq, source)
        self.generation: HybridGeneration | None = None
        self.monitor = Monitor(settings, mesh)
        self._shared_buffers = SharedBuffers(module, mesh)
        if moq is not None:
            moq.start(module, zero)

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
            stack.enter_context(self.monitor.timing("forward"))
            if self.zero.stage3 is not None:
                stack.enter_context(self.zero.stage3.running())
            if self.moq is not None:
                stack.enter_context(self.moq.recording())
            if self._settings.autocast_dtype is not None:
                stack.enter_context(torch.autocast(self.device.type, HALF_DTYPES[self._settings.autocast_dtype]))
            stack.enter_context(document_masks())
            output = self.module(*args, **kwargs)
            if self.moq is not None:
                self.moq.note_output(args, kwargs, output)
            return output

    @pointing_to_plan()
    def backward(self, loss: torch.Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True) -> torch.Tensor:
        """Adds the gradients of `loss`, divided by the accumulation steps unless told not to, and returns that loss."""
        self._require_optimizer("backward")
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            given = f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
            raise UsageError(f"backward needs the loss as one number, not {given}. Pass labels, or take the mean.")
        self.zero.check_loss(loss)
        self.checkpointer.history.losses.append(loss.detach())
        loss = loss / self.optim.accumulation.steps if scale_wrt_gas else loss
        measured = self.moq is not None and self.moq.keep_loss(loss)
        self.monitor.add_loss(loss)
        with self.monitor.timing("backward"):
            self.zero.backward(self.scale(loss), measured or retain_graph)
        return loss

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """What to call `.backward()` on in place of `engine.backward(loss)`. Only under fp16 is it not `loss`."""
        if self.optim.scaler is not None:
            self.checkpointer.history.loss = loss.detach()
        return self.optim.scale(loss)

    @pointing_to_plan()
    def step(self, lr_kwargs: Mapping[str, Any] | None = None) -> None:
        """Call after every micro-batch. At the end of an accumulation it clips, updates and clears the gradients."""
        self._require_optimizer("step")
        optim, moq, self._step_applied = self.optim, self.moq, False
        if not optim.accumulation.at_boundary():
            optim.accumulation.add_micro_batch()
            optim.micro_steps += 1
            return
        with self.monitor.timing("step"), self.zero.mesh.together("step"):
            self._refuse_strangers()
            params = optim.reduce_gradients()  # the last reduce-scatter, and the step's one wait for the device
            if optim.overflow:
                optim.skip()
                self.checkpointer.history.skipped_in_a_row += 1
            else:
                changed = params if moq is None else moq.advance(params)
                optim.step(params, optim.clip_factor(), changed)
                self.checkpointer.history.note_update(params)
                if optim.scheduler is not None:
                    optim.scheduler.step(**(lr_kwargs or {}))
                self._step_applied = True
            if moq is not None:
                moq.forget_losses()
            optim.end_update()
            self._shared_buffers.share()
        optim.micro_steps += 1
        self.monitor.end_update(optim, [] if self.optimizer is None else self.optimizer.param_groups)
        self.checkpointer.poll()  # only at an update are all ranks in one place

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the gradients, as `step` does itself. Between two micro-batches of an update, it does nothing."""
        if self.zero.gradients.is_between_micro_batches:
            return
        if self.moq is not None:
            self.moq.forget_losses()
        if set_to_none:
            self.zero.gradients.drop()
        else:
            type(self.module).zero_grad(self.module, set_to_none=False)

    def barrier(self) -> None:
        """Waits for all ranks. Unlike torch's barrier, it serves the all-gathers of those that still need shards."""
        self.zero.shown.barrier()

    def no_sync(self) -> AbstractContextManager[None]:
        """Backward passes in this block keep their gradients on this rank until a later one, or the update."""
        return self.optim.accumulation.no_sync()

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
        on_demand.offload_states(self.zero, include, device, pin_memory)

    def reload_states(self, non_blocking: bool = False) -> None:
        """Brings back what `offload_states` moved."""
        on_demand.reload_states(self.zero)

    def destroy(self) -> None:
        """Stops training. The model keeps its weights, and from now on its gradients stay in `p.grad`."""
        self.zero.release()
        self.monitor.close()
        self.checkpointer.close()

    # Checkpoints and exports

    def save_checkpoint(
        self,
        save_dir: str | os.PathLike[str] | Location,
        tag: str | int | None = None,
        client_state: Mapping[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
        *,
        asynchronous: bool = False,
        keep_last: int | None = None,
        overwrite: bool = False,
    ) -> bool:
        """Writes `save_dir/tag`, which loads on any number of ranks. The tag is by default `global_step<N>`.

        With `asynchronous`, returns once the state is copied. With `keep_last`, then removes all but that many of
        the run's numbered tags. Another run's tag is replaced only with `overwrite`. `save_dir` may be a URL.
        """
        options = SaveOptions(save_latest, exclude_frozen_parameters, asynchronous, keep_last, overwrite)
        self.checkpointer.save(self.module, save_dir, tag, client_state, options)
        return True

    def wait_for_checkpoint(self) -> None:
        """Returns when the save in the background, if any, is published. Raises its failure."""
        self.checkpointer.wait()

    def load_checkpoint(
        self,
        load_dir: str | os.PathLike[str] | Location,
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
        options = LoadOptions(
            load_module_strict, load_optimizer_states, load_lr_scheduler_states, load_module_only, custom_load_fn
        )
        return self.checkpointer.load(self.module, load_dir, tag, options) or (None, None)

    def export(
        self,
        folder: str | os.PathLike[str],
        dtype: torch.dtype | None = None,
        *,
        merge: bool = False,
        overwrite: bool = False,
    ) -> None:
        """Writes a Hugging Face folder from rank 0, gathering one tensor at a time.

        Of a PEFT model it writes the adapters, or with `merge` the plain model that computes the same. Under MoQ it
        writes a quantized folder, always merged. A model that this run did not write is replaced only with `overwrite`.
        """
        with self.zero.mesh.together("export"):
            refuse_url(Path(folder))
            history = self.checkpointer.history
            export(self.module, self.zero, history, self.moq, self._source, folder, dtype, merge, overwrite)

    def save_16bit_model(
        self,
        save_dir: str | os.PathLike[str],
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Writes one ordinary state dict, in the compute dtype. Rank 0's host must have room for it."""
        path = Path(save_dir, save_filename)
        with self.zero.mesh.together("save_16bit_model"):
            refuse_url(path)
            save_state_dict(self.module, self.zero, path, exclude_frozen_parameters)
        self.checkpointer.history.state_dicts.add(path.resolve())
        return True

    # Settings and counters

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the coming `step` will update the weights."""
        return self.optim.accumulation.at_boundary()

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        """From now on this, and not the count of micro-batches, decides whether `step` updates."""
        self.optim.accumulation.force_boundary(bool(is_boundary))

    def set_train_batch_size(self, train_batch_size: int) -> None:
        """Changes the number of accumulation steps."""
        self.optim.accumulation.set_batch_size(train_batch_size)

    def train_batch_size(self) -> int:
        return self.optim.accumulation.batch_size

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._settings.micro_batch_size

    def gradient_accumulation_steps(self) -> int:
        return self.optim.accumulation.steps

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
        return self.optim.grad_norm

    def was_step_applied(self) -> bool:
        """Whether the last `step` changed the weights."""
        return self._step_applied

    def quantization_bits(self) -> dict[str, int | None]:
        """By name, the present width of each weight that MoQ quantizes: None before its offset. Not collective."""
        return {} if self.moq is None else self.moq.bits()

    def expert_load(self) -> dict[str, list[int]]:
        """For each layer of split experts, the tokens that each has trained on since the last call, over all ranks."""
        loads = self._experts.take_load()
        own = torch.tensor([count for load in loads.values() for count in load], dtype=torch.float64, device="cpu")
        totals = iter((self.zero.mesh.all_reduce(own) / self.tensor_size).long().tolist() if loads else ())
        return {name: [next(totals) for _ in load] for name, load in loads.items()}

    def _weight_holder(self) -> ShardedWeights:
        """How `shardwise.curvature` sees an engine."""
        return ShardedWeights(self.zero)

    def _require_optimizer(self, call: str) -> None:
        if self.zero.optimizer is None or self.zero.released:
            cause = "was destroyed" if self.zero.released else "has no optimizer"
            raise UsageError(
                f"Cannot call {call}: this engine {cause}. Call initialize with an optimizer, as an argument or in "
                "the config."
            )

    def _refuse_strangers(self) -> None:
        """Nothing would average the gradient of a parameter that the engine does not know."""
        for name, param in self.module.named_parameters():
            if id(param) not in self.zero.params and param.grad is not None:
                raise UsageError(f"{name} joined the model after initialize. Call initialize after adding it.")


def _halve(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.half() if tensor.is_floating_point() else tensor
