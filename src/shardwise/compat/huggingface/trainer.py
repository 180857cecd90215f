"""Makes Trainer keep its global batch when it goes on with another number of ranks, as after the loss of a host."""

import functools
import inspect
import json
import logging
import os
from contextlib import ExitStack, suppress
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from shardwise.compat.huggingface.accelerate import sequence_size
from shardwise.errors import ConfigError, UsageError

_FIRST_ATTEMPT = "elastic_batch.json"


class _Batch(NamedTuple):
    total: int  # the global batch
    share: int  # of one rank, as the script asked for it


def adjust(module: ModuleType) -> None:
    """Takes `transformers.trainer`, freshly imported."""
    loop = module.Trainer._inner_training_loop
    signature = inspect.signature(loop)

    @functools.wraps(loop)
    def training_loop(self: Any, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as undo:
            if self.is_deepspeed_enabled:
                checkpoint = signature.bind(self, *args, **kwargs).arguments.get("resume_from_checkpoint")
                _ask_for_new_engine(self, checkpoint)
                _keep_global_batch(self, checkpoint, undo)
            return loop(self, *args, **kwargs)

    tensor_size = module.Trainer.get_tp_size

    @functools.wraps(tensor_size)
    def ranks_with_one_batch(self: Any) -> int:
        """That is all that Trainer takes the tensor size for."""
        plugin = getattr(self.args, "hf_deepspeed_config", None)
        return tensor_size(self) * (1 if plugin is None else sequence_size(plugin.config))

    module.Trainer._inner_training_loop, module.Trainer.get_tp_size = training_loop, ranks_with_one_batch


def _ask_for_new_engine(trainer: Any, checkpoint: str | None) -> None:
    """Trainer is about to destroy the engine that it has, and would then train with it all the same."""
    if trainer.model_wrapped is trainer.model or trainer.args.auto_find_batch_size:
        return
    if checkpoint is None and getattr(trainer.model_wrapped, "optimizer", None) is not None:
        raise UsageError(
            "This Trainer has trained already, and cannot keep its optimizer's state for another train(). Pass "
            "resume_from_checkpoint, or start afresh by setting trainer.model_wrapped = trainer.model first."
        )
    trainer.model_wrapped = trainer.model


def _keep_global_batch(trainer: Any, checkpoint: str | None, undo: ExitStack) -> None:
    """A script that now asks for another share than it did means to change the batch, and is left alone."""
    from transformers import TrainerCallback

    from shardwise.comm import get_mesh

    args, mesh = trainer.args, get_mesh()
    steps = args.gradient_accumulation_steps
    asked = _Batch(trainer.get_total_train_batch_size(args), trainer._train_batch_size * steps)
    with mesh.together("finding Trainer's global batch"):
        found = None
        if mesh.rank == 0:
            found = _saved_batch(checkpoint) if checkpoint else _batch_of_first_attempt(args.output_dir, asked)
    earlier = _Batch(*(mesh.share(found)[0] or asked))
    if earlier.share != asked.share or earlier.total == asked.total:
        return
    per_step, ranks = asked.total // steps, asked.total // asked.share
    if earlier.total % per_step or hasattr(args, "steps_per_generation"):  # TRL has derived that from the steps
        raise ConfigError(
            f"This run had a global batch of {earlier.total}, and on {ranks} data rank(s) it would have {asked.total}. "
            f"Make per_device_train_batch_size x gradient_accumulation_steps x data ranks {earlier.total}. To go on "
            "with another batch on purpose, change the product of the first two."
        )

    class TellEngine(TrainerCallback):
        """Its checkpoints then hold both the global batch and the share that the script asks for."""

        def on_train_begin(self, *_: Any, **__: Any) -> None:
            trainer.model_wrapped.set_train_batch_size(earlier.total)

    trainer.add_callback(TellEngine)
    undo.callback(trainer.remove_callback, TellEngine)
    undo.callback(setattr, args, "gradient_accumulation_steps", steps)
    args.gradient_accumulation_steps = earlier.total // per_step
    if mesh.rank == 0:
        message = "Keeping the global batch of %d on %d data rank(s), with %d accumulation step(s)."
        logging.getLogger("shardwise").warning(message, earlier.total, ranks, args.gradient_accumulation_steps)


def _saved_batch(folder: str) -> _Batch | None:
    from shardwise.checkpoint.opening import open_checkpoint

    with open_checkpoint(folder) as checkpoint:
        run = checkpoint.run
    if not (run.batch_size and run.data_size):
        return None
    return _Batch(run.batch_size, (run.configured_batch_size or run.batch_size) // run.data_size)


def _batch_of_first_attempt(folder: str, asked: _Batch) -> _Batch | None:
    """An elastic job may lose a host before it has a checkpoint to ask."""
    from shardwise.config.environment import is_elastic

    job, path = os.environ.get("TORCHELASTIC_RUN_ID", "none"), Path(folder, _FIRST_ATTEMPT)
    if not is_elastic() or job == "none":  # torchrun's name for every job that was given none
        return None
    with suppress(OSError, ValueError, TypeError, KeyError):
        first = json.loads(path.read_text())
        if (first["job"], first["share"]) == (job, asked.share) and int(first["total"]) > 0:
            return _Batch(int(first["total"]), asked.share)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"job": job, **asked._asdict()}))
    return None
