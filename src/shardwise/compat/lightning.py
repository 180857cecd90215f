"""Lightning's two `DeepSpeedStrategy` classes, where they count on a GPU, on pickles or on DeepSpeed's own files."""

import enum
import functools
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from types import ModuleType
from typing import Any

from shardwise.errors import CheckpointError


def adjust_trainer(module: ModuleType) -> None:
    """Takes `lightning.pytorch.strategies.deepspeed`, freshly imported."""
    strategy = module.DeepSpeedStrategy
    _adjust_both(module)
    # Lightning then accumulates as it does in one process, where an epoch's last batch always ends an update.
    strategy.handles_gradient_accumulation = False
    strategy.block_backward_sync = lambda self: nullcontext()  # it would take the engine for DDP
    # Only the engine may take its hooks off, which `initialize` does as it takes the model over.
    vars(module)["remove_module_hooks"] = lambda model: None

    @_around(strategy, "init_deepspeed")
    def init_deepspeed(plain: Callable[..., None], self: Any) -> None:
        plain(self)
        _keep_lightnings_checkpoints(engine := self.model)
        # Trainer has divided the loss by the accumulation already, and DeepSpeed would do so again.
        vars(engine)["backward"] = functools.partial(engine.backward, scale_wrt_gas=False)
        engine.set_gradient_accumulation_boundary(True)

    @_around(strategy, "teardown")
    def teardown(plain: Callable[..., None], self: Any) -> None:
        """It would move the model and the optimizer's state to the CPU, and shards cannot move."""
        with _set_for_now(self, _lightning_module=None, _optimizers=[]):
            plain(self)


def adjust_fabric(module: ModuleType) -> None:
    """Takes `lightning.fabric.strategies.deepspeed`, freshly imported."""
    strategy = module.DeepSpeedStrategy
    _adjust_both(module)

    @_around(strategy, "_initialize_engine")
    def initialize(
        plain: Callable[..., Any], self: Any, model: Any, optimizer: Any = None, scheduler: Any = None
    ) -> Any:
        engine, *others = plain(self, model, optimizer, scheduler)
        vars(self).setdefault("engines", []).append(engine)
        if scheduler is not None:  # the script steps it
            engine.lr_scheduler = None
        _keep_lightnings_checkpoints(engine)
        return engine, *others

    @_around(strategy, "optimizer_step")
    def optimizer_step(plain: Callable[..., Any], self: Any, optimizer: Any, closure: Any = None) -> Any:
        """Fabric steps DeepSpeed's optimizer, which holds the gradients there. Here the engine does."""
        loss = None if closure is None else closure()
        next(engine for engine in reversed(self.engines) if engine.optimizer is optimizer).step()
        return loss


def adjust_conversion(module: ModuleType) -> None:
    """Takes `lightning.pytorch.utilities.deepspeed`, whose function opens DeepSpeed's files itself."""

    @_around(module, "convert_zero_checkpoint_to_fp32_state_dict")
    def convert(_: Any, checkpoint_dir: Any, output_file: Any, tag: str | None = None) -> dict[str, Any]:
        from pathlib import Path

        import torch

        from shardwise.checkpoint.opening import open_checkpoint
        from shardwise.compat.api.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
        from shardwise.storage.publishing import publishing

        with open_checkpoint(checkpoint_dir, tag) as checkpoint:
            state = dict(checkpoint.run.client_state)
        weights = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag)
        state["state_dict"] = {name.removeprefix("_forward_module."): value for name, value in weights.items()}
        with publishing(Path(os.fspath(output_file))) as draft:
            torch.save(state, draft)
        return state


def _adjust_both(module: ModuleType) -> None:
    @_around(module.DeepSpeedStrategy, "setup_environment")
    def setup_environment(plain: Callable[..., None], self: Any) -> None:
        """It takes only GPUs, since DeepSpeed once did."""
        if self.root_device.type != "cpu":
            return plain(self)
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or the engine would choose a GPU
        with _set_for_now(module, _validate_device_index_selection=lambda devices: None):
            return super(module.DeepSpeedStrategy, self).setup_environment()


def _keep_lightnings_checkpoints(engine: Any) -> None:
    """Lightning replaces its checkpoints on purpose, and restores a scheduler's state but not the rate."""
    save, load = engine.save_checkpoint, engine.load_checkpoint

    def save_checkpoint(path: Any, client_state: Mapping[str, Any], **options: Any) -> bool:
        return save(path, client_state=_storable(client_state, "checkpoint"), overwrite=True, **options)

    def load_checkpoint(path: Any, **options: Any) -> Any:
        return load(path, **options | {"load_lr_scheduler_states": options.get("load_optimizer_states", True)})

    engine.checkpointer.saves_at_any_time = True  # as after a validation in the middle of an accumulation
    vars(engine).update(save_checkpoint=save_checkpoint, load_checkpoint=load_checkpoint)


def _storable(value: Any, where: str) -> Any:
    """Its and Hydra's containers as plain ones. `save_hyperparameters` takes any object, and no resume needs those."""
    from shardwise.checkpoint.native.values import ValueEncoder

    def fits(each: Any) -> bool:
        try:
            ValueEncoder("").encode(each, where)
        except CheckpointError:
            return False
        return True

    if fits(value):
        return value
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, str):
        return str(value)
    if not isinstance(value, Mapping):
        return [_storable(each, where) for each in value] if isinstance(value, Sequence) else value
    plain = {key: _storable(each, str(key)) for key, each in value.items() if not str(key).endswith("hparams_type")}
    if where.endswith("hyper_parameters") and (objects := [key for key, each in plain.items() if not fits(each)]):
        _say_once(", ".join(map(str, objects)))
        return {key: each for key, each in plain.items() if key not in objects}
    return plain


@functools.cache
def _say_once(names: str) -> None:
    message = "Checkpoints hold no pickles, so they leave out the hyperparameters %s. Give load_from_checkpoint those."
    logging.getLogger("shardwise").warning(message, names)


@contextmanager
def _set_for_now(owner: Any, **values: Any) -> Iterator[None]:
    usual = {name: vars(owner)[name] for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(usual)


def _around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces a function by one that is handed the former first."""

    def replace(function: Callable[..., Any]) -> None:
        plain = getattr(owner, name)
        setattr(owner, name, functools.wraps(plain)(lambda *args, **kwargs: function(plain, *args, **kwargs)))

    return replace


ADJUSTMENTS = {
    **{f"{root}.strategies.deepspeed": adjust_trainer for root in ("lightning.pytorch", "pytorch_lightning")},
    **{f"{root}.utilities.deepspeed": adjust_conversion for root in ("lightning.pytorch", "pytorch_lightning")},
    **{f"{root}.strategies.deepspeed": adjust_fabric for root in ("lightning.fabric", "lightning_fabric")},
}
