"""The calls by which an engine saves, loads and exports."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from shardwise.export.origin import Origin
from shardwise.train.checkpoint.config import configured
from shardwise.train.checkpoint.loading import LoadOptions, load
from shardwise.train.checkpoint.state import Parts
from shardwise.train.engine_state import EngineState
from shardwise.train.exporting import export
from shardwise.train.zero.whole import save_state_dict


class EngineFiles(EngineState):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        history = self._checkpointer.history
        history.configured, history.origin = configured(self.optimizer, self.lr_scheduler), Origin.of(self._source)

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
        overwrite: bool = False,
    ) -> bool:
        """Writes `save_dir/tag`, which loads on any number of ranks. The tag is by default `global_step<N>`.

        With `asynchronous`, returns once the state is copied. With `keep_last`, then removes all but that many of
        the run's numbered tags. Another run's tag is replaced only with `overwrite`.
        """
        self._checkpointer.save(
            self._parts(),
            save_dir,
            tag,
            client_state,
            latest=save_latest,
            exclude_frozen=exclude_frozen_parameters,
            asynchronous=asynchronous,
            keep_last=keep_last,
            overwrite=overwrite,
        )
        return True

    def wait_for_checkpoint(self) -> None:
        """Returns when the save in the background, if any, is published. Raises its failure."""
        self._checkpointer.wait()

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
        self._checkpointer.wait(load_dir)
        options = LoadOptions(
            load_module_strict, load_optimizer_states, load_lr_scheduler_states, load_module_only, custom_load_fn
        )
        moq = nullcontext() if self._moq is None else self._moq.loading(in_floats=custom_load_fn is not None)
        with moq, self._zero.state_as_shards():
            loaded = load(self._parts(), load_dir, tag, options)
        if loaded is None:
            return None, None
        self._accumulated, self._loss_was_scaled = 0, False
        self._sharpness.forget()
        self.set_train_batch_size(loaded.batch_size or self.train_batch_size())
        return loaded.path, loaded.client_state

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
        writes a quantized folder. A model that this run did not write is replaced only with `overwrite`.
        """
        with self._mesh.together("export"):
            export(self._parts(), self._source, folder, dtype, merge, overwrite)

    def save_16bit_model(
        self,
        save_dir: str | os.PathLike[str],
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Writes one ordinary state dict, in the compute dtype. Rank 0's host must have room for it."""
        path = Path(save_dir, save_filename)
        with self._mesh.together("save_16bit_model"):
            save_state_dict(self.module, self._zero, path, exclude_frozen_parameters)
        self._checkpointer.history.state_dicts.add(path.resolve())
        return True

    def _parts(self) -> Parts:
        objects = self.module, self._zero, self, self.lr_scheduler, self._scaler, self.training_dataloader
        return Parts(*objects, self._settings, self._checkpointer.history, self._accumulated > 0, self._moq)
